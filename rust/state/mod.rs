//! Which state is held for which tokens, and what to let go first.
//!
//! Invariants:
//! - Unless the layout is `Whole`, every edge belongs to one segment, and a segment's edges are one
//!   chain. A fork cuts the edge and leaves the segment whole.
//! - Every leaf ends a segment or holds a checkpoint: paths without state are pruned.
//! - A segment expires no earlier than anything that rests on it.
//!
//! Using a path costs time in proportion to its nodes. Only the methods for start-up and
//! idle time (`settle_forks`, `unsaved`, `superseded`) depend on the size of the trie.

mod branches;
mod edit;
mod evict;
mod items;
#[cfg(test)]
mod tests;
mod touch;
mod worth;

use std::collections::HashMap;
use std::mem::take;

pub use items::{Budget, ItemId};
pub use worth::Kinds;

use crate::Token;
use crate::trie::{NodeId, Payload, Reach, Trie};
use items::{Item, Items, Shape};
use worth::Role;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layout {
    /// Any position that segments cover can be restored.
    Segments,
    /// A position needs its segments and a checkpoint.
    SegmentsAndCheckpoints,
    /// There are no segments: a checkpoint restores alone.
    Whole,
}

#[derive(Default)]
struct Slot {
    segment: Option<ItemId>,
    checkpoint: Option<ItemId>,
    /// Outlives the checkpoint, since it tells the conversation's shape.
    kinds: Kinds,
    /// The first node of a branch that a request in progress has made.
    newly_forked: bool,
    /// The first node of a branch that the client has replaced.
    left_behind: bool,
}

impl Payload for Slot {
    fn first_part(&mut self) -> Self {
        Self {
            segment: self.segment,
            newly_forked: take(&mut self.newly_forked),
            left_behind: take(&mut self.left_behind),
            ..Self::default()
        }
    }
}

#[derive(Debug, Default, PartialEq)]
pub struct Match {
    pub held_tokens: usize,
    /// The deepest position that can be restored.
    pub position: usize,
    pub checkpoint: Option<ItemId>,
}

/// The part of a segment that a path uses.
#[derive(Debug, PartialEq)]
pub struct Span {
    pub segment: ItemId,
    pub start: usize,
    pub end: usize,
}

/// An item's place in the trie: after `start` tokens of the path that `base` ends.
#[derive(Debug, PartialEq)]
pub struct Placement {
    pub is_checkpoint: bool,
    pub base: Option<ItemId>,
    pub start: usize,
    pub tokens: Vec<Token>,
    pub kinds: Kinds,
}

pub struct StateIndex {
    layout: Layout,
    trie: Trie<Slot>,
    items: Items,
    clock: u64,
    pins: HashMap<u64, (Vec<u8>, Vec<Token>)>,
    last_pin: u64,
}

impl StateIndex {
    pub fn new(layout: Layout) -> Self {
        Self {
            layout,
            trie: Trie::default(),
            items: Items::default(),
            clock: 0,
            pins: HashMap::new(),
            last_pin: 0,
        }
    }

    pub fn total(&self, budget: Budget) -> u64 {
        self.items.total(budget)
    }

    pub fn find(&self, scope: &[u8], tokens: &[Token]) -> Match {
        let Some(reach) = self.trie.reach(scope, tokens) else {
            return Match::default();
        };
        let checkpoint = self.last_checkpoint(reach);
        let position = match self.layout {
            Layout::Segments => reach.matched,
            _ => checkpoint.map_or(0, |id| self.end_of(id)),
        };
        Match {
            held_tokens: reach.matched,
            position,
            checkpoint,
        }
    }

    /// The segments under the held part of `tokens`, cut to begin at `start`, in order.
    pub fn spans(&self, scope: &[u8], tokens: &[Token], start: usize) -> Vec<Span> {
        let mut spans = Vec::new();
        if let Some(reach) = self.trie.reach(scope, tokens) {
            let mut end = reach.matched;
            for segment in self.segments_under(reach.node) {
                let start = start.max(self.start_of(segment));
                if start < end {
                    spans.push(Span {
                        segment,
                        start,
                        end,
                    });
                    end = start;
                }
            }
        }
        spans.reverse();
        spans
    }

    /// What a file must say so that the item can be put back after a restart.
    pub fn placement(&self, id: ItemId) -> Option<Placement> {
        let item = self.items.get(id)?;
        let node = item.node;
        let base = self.segments_under(node).find(|&segment| segment != id);
        let start = base.map_or(0, |_| self.start_of(id));
        Some(Placement {
            is_checkpoint: item.role().is_some(),
            base,
            start,
            tokens: self.trie.tokens(node, start),
            kinds: self.trie[node].payload.kinds,
        })
    }

    /// The tokens from the root to the item's end.
    pub fn tokens(&self, id: ItemId) -> Option<Vec<Token>> {
        Some(self.trie.tokens(self.items.get(id)?.node, 0))
    }

    fn start_of(&self, id: ItemId) -> usize {
        match self.items[id].shape {
            Shape::Segment { start, .. } => start,
            Shape::Checkpoint(_) => self.end_of(id),
        }
    }

    fn end_of(&self, id: ItemId) -> usize {
        self.trie[self.items[id].node].end()
    }

    fn last_checkpoint(&self, reach: Reach) -> Option<ItemId> {
        let nodes = self.trie.ancestry(reach.node).map(|id| &self.trie[id]);
        nodes
            .filter(|node| node.end() <= reach.matched)
            .find_map(|node| node.payload.checkpoint)
    }

    /// The segments from `node` back to the root, each once.
    fn segments_under(&self, node: NodeId) -> impl Iterator<Item = ItemId> {
        let mut previous = None;
        (self.trie.ancestry(node))
            .filter_map(|node| self.trie[node].payload.segment)
            .filter(move |&segment| previous.replace(segment) != Some(segment))
    }
}
