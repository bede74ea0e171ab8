//! Choosing what to let go, and what to write to disk.

use std::collections::HashSet;

use super::{Budget, ItemId, Layout, Shape, StateIndex};
use crate::Token;
use crate::trie::NodeId;

impl StateIndex {
    /// Until `unpin`, what it takes to restore `tokens` goes last, even if it is added later.
    pub fn pin(&mut self, scope: &[u8], tokens: &[Token]) -> u64 {
        self.last_pin += 1;
        (self.pins).insert(self.last_pin, (scope.to_vec(), tokens.to_vec()));
        self.last_pin
    }

    pub fn unpin(&mut self, pin: u64) {
        self.pins.remove(&pin);
    }

    /// The next item to go from `budget`. The item `incoming` and its segments count as pinned.
    pub fn victim(&self, budget: Budget, incoming: Option<ItemId>) -> Option<ItemId> {
        let mut pinned = HashSet::new();
        for (scope, tokens) in self.pins.values() {
            if let Some(reach) = self.trie.reach(scope, tokens) {
                pinned.extend(self.segments_under(reach.node));
                pinned.extend(self.last_checkpoint(reach));
            }
        }
        if let Some(item) = incoming.and_then(|id| self.items.get(id)) {
            pinned.extend(self.segments_under(item.node).chain(incoming));
        }
        let queue = || self.items.queue(budget);
        queue()
            .find(|id| !pinned.contains(id))
            .or_else(|| queue().next())
    }

    /// Whether the item should move to disk when RAM lets it go.
    pub fn is_durable(&self, id: ItemId) -> bool {
        self.items.get(id).is_some_and(|item| match item.shape {
            Shape::Segment { load, .. } => load > 0 || self.layout == Layout::Segments,
            Shape::Checkpoint(role) => role.is_durable(),
        })
    }

    /// The files to write, in order, so that the item outlives a restart.
    pub fn unsaved_for(&self, id: ItemId) -> Vec<ItemId> {
        self.unsaved_among([id].into_iter())
    }

    /// The same for all durable state, most valued first.
    pub fn unsaved(&self) -> Vec<ItemId> {
        // Where checkpoints are needed, a segment is written only on behalf of one.
        let budget = match self.layout {
            Layout::Segments => Budget::RamBytes,
            _ => Budget::Checkpoints,
        };
        let valued = self.items.queue(budget).rev();
        self.unsaved_among(valued.filter(|&id| self.is_durable(id)))
    }

    /// The same for the durable state among the next `bytes` that RAM would let go.
    pub fn unsaved_and_next_to_go(&self, bytes: u64) -> Vec<ItemId> {
        let mut seen_bytes = 0;
        let next = self.items.queue(Budget::RamBytes).take_while(|&id| {
            let wanted = seen_bytes < bytes;
            seen_bytes += self.items[id].ram_bytes.unwrap_or(0);
            wanted
        });
        self.unsaved_among(next.filter(|&id| self.is_durable(id)))
    }

    /// How many tokens up to the item's end a restart would lose.
    pub fn unsaved_tokens(&self, id: ItemId) -> usize {
        let Some(item) = self.items.get(id) else {
            return 0;
        };
        let mut nodes = self.trie.ancestry(item.node).map(|node| &self.trie[node]);
        let saved = nodes.find(|node| {
            let restorer = match self.layout {
                Layout::Segments => node.payload.segment,
                _ => node.payload.checkpoint,
            };
            restorer.is_some_and(|id| !self.lacks_file(id))
        });
        self.end_of(id) - saved.map_or(0, |node| node.end())
    }

    /// The checkpoints that have a file and no longer deserve one.
    pub fn superseded(&self) -> Vec<ItemId> {
        (self.items.queue(Budget::Checkpoints))
            .filter(|&id| self.items[id].disk_bytes.is_some() && !self.is_durable(id))
            .collect()
    }

    fn unsaved_among(&self, ids: impl Iterator<Item = ItemId>) -> Vec<ItemId> {
        let mut seen = HashSet::new();
        let mut order = Vec::new();
        let nodes = ids.filter_map(|id| Some((id, self.items.get(id)?.node)));
        for (id, node) in nodes {
            let needed = self.unseen_support(id, node, &mut seen);
            order.extend((needed.into_iter().rev()).filter(|&id| self.lacks_file(id)));
        }
        order
    }

    /// The item, then its segments back to the first that is in `seen`.
    fn unseen_support(&self, id: ItemId, node: NodeId, seen: &mut HashSet<ItemId>) -> Vec<ItemId> {
        let segments = self.segments_under(node).filter(|&segment| segment != id);
        ([id].into_iter().chain(segments))
            .take_while(|&id| seen.insert(id))
            .collect()
    }

    fn lacks_file(&self, id: ItemId) -> bool {
        self.items[id].disk_bytes.is_none()
    }
}
