//! Segments and checkpoints with their sizes, in the order in which they are let go.
//!
//! Invariant: each queue holds exactly the items that count against its budget, and its total is
//! their sum. Every change goes through `insert`, `update` or `remove`, which keep it so.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};
use std::ops::Index;

use super::worth::Role;
use crate::trie::NodeId;

/// Never reused.
pub type ItemId = u64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Budget {
    RamBytes,
    DiskBytes,
    Checkpoints,
}

const BUDGETS: [Budget; 3] = [Budget::RamBytes, Budget::DiskBytes, Budget::Checkpoints];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shape {
    /// `load` counts the checkpoints and segments that rest directly on it.
    Segment {
        start: usize,
        load: usize,
    },
    Checkpoint(Role),
}

#[derive(Clone, Copy, Debug)]
pub struct Item {
    pub shape: Shape,
    /// The node at which it ends.
    pub node: NodeId,
    /// `None` while it is not in that tier.
    pub ram_bytes: Option<u64>,
    pub disk_bytes: Option<u64>,
    /// The logical time of its last use.
    pub used: u64,
    /// `used` plus a credit for what its loss would cost. The lowest goes first.
    pub expiry: u64,
}

/// At equal expiry, whatever rests on a segment sorts before it: checkpoints, then later segments.
type Place = (u64, Option<Reverse<usize>>, ItemId);

impl Item {
    fn place(&self, id: ItemId) -> Place {
        match self.shape {
            Shape::Segment { start, .. } => (self.expiry, Some(Reverse(start)), id),
            Shape::Checkpoint(_) => (self.expiry, None, id),
        }
    }

    pub fn cost(&self, budget: Budget) -> Option<u64> {
        match budget {
            Budget::RamBytes => self.ram_bytes,
            Budget::DiskBytes => self.disk_bytes,
            Budget::Checkpoints => self.role().map(|_| 1),
        }
    }

    pub fn role(&self) -> Option<Role> {
        match self.shape {
            Shape::Checkpoint(role) => Some(role),
            Shape::Segment { .. } => None,
        }
    }

    pub fn set_role(&mut self, role: Role) {
        self.shape = Shape::Checkpoint(role);
        self.expiry = self.used + role.credit();
    }
}

#[derive(Default)]
struct Queue {
    order: BTreeSet<Place>,
    total: u64,
}

#[derive(Default)]
pub struct Items {
    items: HashMap<ItemId, Item>,
    queues: [Queue; 3],
    last_id: ItemId,
}

impl Items {
    pub fn get(&self, id: ItemId) -> Option<&Item> {
        self.items.get(&id)
    }

    pub fn total(&self, budget: Budget) -> u64 {
        self.queues[budget as usize].total
    }

    /// The items that count against `budget`, least valued first.
    pub fn queue(&self, budget: Budget) -> impl DoubleEndedIterator<Item = ItemId> {
        let order = &self.queues[budget as usize].order;
        order.iter().map(|&(.., id)| id)
    }

    pub fn insert(&mut self, item: Item) -> ItemId {
        self.last_id += 1;
        enqueue(&mut self.queues, self.last_id, &item);
        self.items.insert(self.last_id, item);
        self.last_id
    }

    pub fn update(&mut self, id: ItemId, change: impl FnOnce(&mut Item)) {
        if let Some(item) = self.items.get_mut(&id) {
            dequeue(&mut self.queues, id, item);
            change(item);
            enqueue(&mut self.queues, id, item);
        }
    }

    pub fn remove(&mut self, id: ItemId) -> Option<Item> {
        let item = self.items.remove(&id)?;
        dequeue(&mut self.queues, id, &item);
        Some(item)
    }
}

fn enqueue(queues: &mut [Queue], id: ItemId, item: &Item) {
    for (queue, budget) in queues.iter_mut().zip(BUDGETS) {
        if let Some(cost) = item.cost(budget) {
            queue.order.insert(item.place(id));
            queue.total += cost;
        }
    }
}

fn dequeue(queues: &mut [Queue], id: ItemId, item: &Item) {
    for (queue, budget) in queues.iter_mut().zip(BUDGETS) {
        if let Some(cost) = item.cost(budget) {
            queue.order.remove(&item.place(id));
            queue.total -= cost;
        }
    }
}

impl Index<ItemId> for Items {
    type Output = Item;

    fn index(&self, id: ItemId) -> &Item {
        &self.items[&id]
    }
}
