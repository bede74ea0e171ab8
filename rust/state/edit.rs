//! Adding items to the trie and taking them out.

use super::{Item, ItemId, Kinds, Layout, Role, Shape, StateIndex};
use crate::Token;
use crate::trie::NodeId;

impl StateIndex {
    /// Adds a segment for the tokens not yet held. Its blob begins at `start`.
    /// `None` if that leaves a gap or adds nothing. The item is in no tier until it has a size.
    pub fn add_segment(&mut self, scope: &[u8], tokens: &[Token], start: usize) -> Option<ItemId> {
        let held = self.held(scope, tokens);
        if self.layout == Layout::Whole || start > held || held == tokens.len() {
            return None;
        }
        let node = self.extend(scope, tokens, held);
        let shape = Shape::Segment {
            start: held,
            load: 0,
        };
        let id = self.new_item(shape, node);
        self.trie[node].payload.segment = Some(id);
        self.change_load(self.trie[node].parent(), 1);
        self.touch_path(node);
        Some(id)
    }

    /// Adds a checkpoint at the end of `tokens`. `None` without its segments, or if one is there.
    pub fn add_checkpoint(
        &mut self,
        scope: &[u8],
        tokens: &[Token],
        kinds: Kinds,
    ) -> Option<ItemId> {
        let held = self.held(scope, tokens);
        let supported = match self.layout {
            Layout::Segments => false,
            Layout::SegmentsAndCheckpoints => held == tokens.len(),
            Layout::Whole => true,
        };
        if !supported || tokens.is_empty() {
            return None;
        }
        let node = self.extend(scope, tokens, held);
        if self.trie[node].payload.checkpoint.is_some() {
            return None;
        }
        let position = tokens.len();
        let id = self.new_item(Shape::Checkpoint(Role::Tip { position }), node);
        self.trie[node].payload.checkpoint = Some(id);
        self.change_load(Some(node), 1);
        self.mark(id, kinds);
        Some(id)
    }

    /// Says how much of RAM the item takes; `None` if it is not there.
    pub fn set_ram_bytes(&mut self, id: ItemId, bytes: Option<u64>) {
        self.items.update(id, |item| item.ram_bytes = bytes);
    }

    /// Says how large the item's file is; `None` if it has none.
    pub fn set_disk_bytes(&mut self, id: ItemId, bytes: Option<u64>) {
        self.items.update(id, |item| item.disk_bytes = bytes);
    }

    /// Removes an item and all that rests on it. Returns what was removed.
    pub fn remove(&mut self, id: ItemId) -> Vec<ItemId> {
        match self.items.get(id).map(|item| item.shape) {
            Some(Shape::Segment { .. }) => self.remove_segment(id),
            Some(Shape::Checkpoint(_)) => {
                self.remove_checkpoint(id);
                vec![id]
            }
            None => Vec::new(),
        }
    }

    /// Removes every path that begins with `tokens`. Returns what was removed, and the segment
    /// that had both their last token and earlier ones, which now ends before it.
    pub fn cut(&mut self, scope: &[u8], tokens: &[Token]) -> (Vec<ItemId>, Option<ItemId>) {
        let reach = (self.trie.reach(scope, tokens)).filter(|reach| reach.matched == tokens.len());
        let (Some(reach), Some((_, kept))) = (reach, tokens.split_last()) else {
            return (Vec::new(), None);
        };
        let shortened =
            (self.trie[reach.node].payload.segment).filter(|&id| self.start_of(id) < kept.len());
        let doomed: Vec<ItemId> = (self.trie.subtree(reach.node).into_iter())
            .map(|node| &self.trie[node].payload)
            .flat_map(|slot| [slot.checkpoint, slot.segment])
            .filter(|&id| id != shortened)
            .flatten()
            .collect();
        let removed = doomed.into_iter().flat_map(|id| self.remove(id)).collect();
        if let Some(id) = shortened {
            let end = self.trie.insert(scope, kept);
            let rest = self.trie.reach(scope, tokens).expect("it is still there");
            for node in self.trie.subtree(rest.node).into_iter().rev() {
                self.trie.remove_leaf(node);
            }
            self.items.update(id, |item| item.node = end);
        }
        // The last checkpoint that is left is the path's tip now.
        if let Some(id) = self.find(scope, kept).checkpoint {
            self.touch(id);
        }
        (removed, shortened)
    }

    fn remove_checkpoint(&mut self, id: ItemId) {
        let node = self.items[id].node;
        self.trie[node].payload.checkpoint = None;
        self.close_gap(id);
        self.items.remove(id);
        self.change_load(Some(node), -1);
        self.prune(node);
    }

    fn remove_segment(&mut self, id: ItemId) -> Vec<ItemId> {
        let first = (self.trie.ancestry(self.items[id].node))
            .take_while(|&node| self.trie[node].payload.segment == Some(id))
            .last()
            .expect("a segment owns the edge at its end");
        let base = self.trie[first].parent().expect("a root has no segment");
        let mut removed = Vec::new();
        for node in self.trie.subtree(first).into_iter().rev() {
            let slot = &self.trie[node].payload;
            let ids = [slot.checkpoint, slot.segment].into_iter().flatten();
            removed.extend(ids.filter(|&id| self.items.remove(id).is_some()));
            self.trie.remove_leaf(node);
        }
        self.change_load(Some(base), -1);
        self.prune(base);
        removed
    }

    /// Drops the nodes that lead to no state any more, and heals a cut that lost its reason.
    fn prune(&mut self, mut id: NodeId) {
        loop {
            let node = &self.trie[id];
            let (slot, parent) = (&node.payload, node.parent());
            if slot.checkpoint.is_some() || node.children().len() > 1 {
                return;
            }
            let only_child = node.children().next();
            if let Some(child) = only_child {
                let same_segment = self.trie[child].payload.segment == slot.segment;
                if parent.is_some() && same_segment && slot.kinds == Kinds::default() {
                    let (newly_forked, left_behind) = (slot.newly_forked, slot.left_behind);
                    let heir = &mut self.trie[child].payload;
                    (heir.newly_forked, heir.left_behind) = (newly_forked, left_behind);
                    self.trie.merge_into_child(id);
                }
                return;
            }
            if slot.segment.is_some() {
                return;
            }
            self.trie.remove_leaf(id);
            match parent {
                Some(parent) => id = parent,
                None => return,
            }
        }
    }

    fn change_load(&mut self, node: Option<NodeId>, change: isize) {
        let Some(segment) = node.and_then(|node| self.trie[node].payload.segment) else {
            return;
        };
        let needs_checkpoint = self.layout != Layout::Segments;
        self.items.update(segment, |item| {
            if let Shape::Segment { load, .. } = &mut item.shape {
                *load = load.strict_add_signed(change);
                if *load == 0 && needs_checkpoint {
                    // Nothing can be restored from it, so it has no credit.
                    item.expiry = item.used;
                }
            }
        });
    }

    fn extend(&mut self, scope: &[u8], tokens: &[Token], held: usize) -> NodeId {
        let node = self.trie.insert(scope, tokens);
        if held < tokens.len() {
            let parent = self.trie[node].parent().expect("a new leaf has a parent");
            let has_siblings = self.trie[parent].children().len() > 1;
            self.trie[node].payload.newly_forked = has_siblings;
        }
        node
    }

    fn held(&self, scope: &[u8], tokens: &[Token]) -> usize {
        (self.trie.reach(scope, tokens)).map_or(0, |reach| reach.matched)
    }

    fn new_item(&mut self, shape: Shape, node: NodeId) -> ItemId {
        self.items.insert(Item {
            shape,
            node,
            ram_bytes: None,
            disk_bytes: None,
            used: 0,
            expiry: 0,
        })
    }
}
