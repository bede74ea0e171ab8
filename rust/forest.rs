//! An LRU in which a parent outlives its children.
//!
//! Invariants: `leaves` holds exactly the childless entries; keys are never reused, so a child
//! of a removed entry simply has no parent.

use std::collections::{BTreeSet, HashMap};

pub type Key = u64;

struct Entry<T> {
    value: T,
    parent: Option<Key>,
    children: usize,
    size_bytes: usize,
    used: u64,
}

#[derive(Default)]
pub struct Forest<T> {
    entries: HashMap<Key, Entry<T>>,
    leaves: BTreeSet<(u64, Key)>,
    clock: u64,
    size_bytes: usize,
}

impl<T> Forest<T> {
    pub fn size_bytes(&self) -> usize {
        self.size_bytes
    }

    pub fn get(&self, key: Key) -> Option<&T> {
        self.entries.get(&key).map(|entry| &entry.value)
    }

    pub fn parent(&self, key: Key) -> Option<Key> {
        self.entries.get(&key)?.parent
    }

    pub fn children(&self, key: Key) -> usize {
        self.entries.get(&key).map_or(0, |entry| entry.children)
    }

    pub fn is_leaf(&self, key: Key) -> bool {
        (self.entries.get(&key)).is_some_and(|entry| entry.children == 0)
    }

    pub fn insert(&mut self, value: T, parent: Option<Key>, size_bytes: usize) -> Key {
        self.clock += 1;
        let key = self.clock;
        let parent = parent.filter(|parent| self.entries.contains_key(parent));
        if let Some(parent) = parent {
            self.update(parent, |entry| entry.children += 1);
        }
        let entry = Entry {
            value,
            parent,
            children: 0,
            size_bytes,
            used: self.clock,
        };
        self.entries.insert(key, entry);
        self.leaves.insert((self.clock, key));
        self.size_bytes += size_bytes;
        key
    }

    pub fn touch(&mut self, key: Key) {
        self.clock += 1;
        let now = self.clock;
        self.update(key, |entry| entry.used = now);
    }

    pub fn resize(&mut self, key: Key, size_bytes: usize) {
        if let Some(entry) = self.entries.get_mut(&key) {
            self.size_bytes = self.size_bytes - entry.size_bytes + size_bytes;
            entry.size_bytes = size_bytes;
        }
    }

    /// The least recently used entry without children.
    pub fn oldest_leaf(&self) -> Option<Key> {
        self.leaves.first().map(|&(_, key)| key)
    }

    pub fn remove(&mut self, key: Key) -> Option<T> {
        let removed = self.entries.remove(&key)?;
        self.leaves.remove(&(removed.used, key));
        self.size_bytes -= removed.size_bytes;
        if let Some(parent) = removed.parent {
            // Using a child uses its parent. Passing that on only now keeps `touch` off the chain.
            self.update(parent, |entry| {
                entry.children -= 1;
                entry.used = entry.used.max(removed.used);
            });
        }
        Some(removed.value)
    }

    fn update(&mut self, key: Key, change: impl FnOnce(&mut Entry<T>)) {
        let Some(entry) = self.entries.get_mut(&key) else {
            return;
        };
        self.leaves.remove(&(entry.used, key));
        change(entry);
        if entry.children == 0 {
            self.leaves.insert((entry.used, key));
        }
    }
}
