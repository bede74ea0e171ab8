//! Frontier records, indexed by id, by alias and by history hash.
//!
//! A record's sequence is the first `shared` tokens of its parent's, then its own:
//!
//! ```text
//! parent  |-------------------------|
//! record  |----- shared -----|----- own -----|
//! ```
//!
//! Invariants: a record with `shared > 0` has its parent, because only leaves are removed; the
//! indexes hold exactly the records present, oldest first.

use std::collections::HashMap;
use std::hash::Hash;

use crate::forest::{Forest, Key};
use crate::{Token, common_prefix};

/// Index entries and allocations, so that the size bound also holds for many small records.
const OVERHEAD_BYTES: usize = 512;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Record {
    pub id: String,
    pub scope: Vec<u8>,
    pub history: Vec<u8>,
    pub parent: Option<String>,
    pub shared: usize,
    pub own: Vec<Token>,
    pub aliases: Vec<String>,
    pub payload: Vec<u8>,
}

impl Record {
    fn length(&self) -> usize {
        self.shared + self.own.len()
    }

    pub fn size_bytes(&self) -> usize {
        let aliases: usize = self.aliases.iter().map(String::len).sum();
        OVERHEAD_BYTES + size_of_val(&self.own[..]) + aliases + self.payload.len()
    }
}

#[derive(Default)]
pub struct Records {
    forest: Forest<Box<Record>>,
    by_id: HashMap<String, Key>,
    by_alias: HashMap<String, Vec<Key>>,
    by_history: HashMap<Vec<u8>, Vec<Key>>,
}

impl Records {
    pub fn size_bytes(&self) -> usize {
        self.forest.size_bytes()
    }

    /// How many leading `tokens` a child of the record `id` need not hold.
    pub fn shared_with(&self, id: &str, tokens: &[Token]) -> usize {
        let Some(&key) = self.by_id.get(id) else {
            return 0;
        };
        let mut shared = 0;
        for piece in self.pieces(key, 0) {
            let matched = common_prefix(piece, &tokens[shared..]);
            shared += matched;
            if matched < piece.len() {
                break;
            }
        }
        shared
    }

    /// How many of a record's leading tokens another record of its scope has too.
    pub fn shared_with_others(&mut self, id: &str) -> usize {
        let Some(tokens) = self.tokens(id, 0) else {
            return 0;
        };
        let own_key = self.by_id[id];
        let scope = &self.record(own_key).scope;
        let mut matched: HashMap<Key, usize> = HashMap::new();
        for key in self.keys() {
            let record = self.record(key);
            if record.scope != *scope {
                continue;
            }
            let parent = self.forest.parent(key).and_then(|key| matched.get(&key));
            let mut length = parent.map_or(0, |&length| length.min(record.shared));
            if length == record.shared {
                length += common_prefix(&record.own, &tokens[length..]);
            }
            matched.insert(key, length);
        }
        matched.remove(&own_key);
        matched.into_values().max().unwrap_or(0)
    }

    /// False if the id is taken, or the record leans on tokens that no parent has.
    pub fn insert(&mut self, record: Record) -> bool {
        let parent = (record.parent.as_ref()).and_then(|id| self.by_id.get(id).copied());
        let available = parent.map_or(0, |key| self.record(key).length());
        if record.shared > available || self.by_id.contains_key(&record.id) {
            return false;
        }
        let size_bytes = record.size_bytes();
        let key = self.forest.insert(Box::new(record), parent, size_bytes);
        let record = self.forest.get(key).expect("just inserted");
        self.by_id.insert(record.id.clone(), key);
        list(&mut self.by_history, record.history.clone(), key);
        for alias in &record.aliases {
            list(&mut self.by_alias, alias.clone(), key);
        }
        true
    }

    /// The records made under a history, newest first.
    pub fn under(&self, history: &[u8]) -> impl Iterator<Item = &Record> {
        let keys = self.by_history.get(history).into_iter().flatten();
        keys.rev().map(|&key| self.record(key))
    }

    /// The record of `scope` with that id, or else the newest with that alias.
    pub fn named(&self, scope: &[u8], name: &str) -> Option<&Record> {
        let aliased = self.by_alias.get(name).into_iter().flatten().rev();
        let keys = self.by_id.get(name).into_iter().chain(aliased);
        keys.map(|&key| self.record(key))
            .find(|record| record.scope == scope)
    }

    pub fn get(&self, id: &str) -> Option<&Record> {
        self.by_id.get(id).map(|&key| self.record(key))
    }

    /// Oldest first, so that a parent comes before its children.
    pub fn ids(&self) -> Vec<&str> {
        let keys = self.keys().into_iter();
        keys.map(|key| self.record(key).id.as_str()).collect()
    }

    pub fn children(&self, id: &str) -> usize {
        (self.by_id.get(id)).map_or(0, |&key| self.forest.children(key))
    }

    /// False if there is no such record, or it has children.
    pub fn remove(&mut self, id: &str) -> bool {
        let leaf = self.by_id.get(id).filter(|&&key| self.forest.is_leaf(key));
        leaf.copied().and_then(|key| self.take(key)).is_some()
    }

    /// A record's sequence from `start` on, which counts as a use.
    pub fn tokens(&mut self, id: &str, start: usize) -> Option<Vec<Token>> {
        let key = *self.by_id.get(id)?;
        self.forest.touch(key);
        Some(self.pieces(key, start).concat())
    }

    /// Evicts leaves, least recently used first, down to the bound. Returns their ids.
    pub fn shrink_to(&mut self, bound_bytes: usize) -> Vec<String> {
        let mut evicted = Vec::new();
        while self.size_bytes() > bound_bytes
            && let Some(key) = self.forest.oldest_leaf()
            && let Some(record) = self.take(key)
        {
            evicted.push(record.id);
        }
        evicted
    }

    fn take(&mut self, key: Key) -> Option<Box<Record>> {
        let record = self.forest.remove(key)?;
        self.by_id.remove(&record.id);
        unlist(&mut self.by_history, &record.history, key);
        for alias in &record.aliases {
            unlist(&mut self.by_alias, alias, key);
        }
        Some(record)
    }

    /// Oldest first.
    fn keys(&self) -> Vec<Key> {
        let mut keys: Vec<_> = self.by_id.values().copied().collect();
        keys.sort_unstable();
        keys
    }

    fn record(&self, key: Key) -> &Record {
        self.forest.get(key).expect("indexed records are present")
    }

    /// The slices that make up a record's sequence from `start` on, in order.
    fn pieces(&self, mut key: Key, start: usize) -> Vec<&[Token]> {
        let mut pieces = Vec::new();
        let mut missing = self.record(key).length();
        loop {
            let record = self.record(key);
            let from = record.shared.max(start);
            if from < missing {
                pieces.push(&record.own[from - record.shared..missing - record.shared]);
                missing = from;
            }
            if missing <= start {
                pieces.reverse();
                return pieces;
            }
            key = self.forest.parent(key).expect("parents outlive children");
        }
    }
}

fn list<K: Eq + Hash>(index: &mut HashMap<K, Vec<Key>>, name: K, key: Key) {
    // Nearly every list stays at one key.
    let keys = index.entry(name).or_insert_with(|| Vec::with_capacity(1));
    keys.push(key);
}

fn unlist<K: Eq + Hash>(index: &mut HashMap<K, Vec<Key>>, name: &K, key: Key) {
    if let Some(keys) = index.get_mut(name) {
        keys.retain(|&listed| listed != key);
        if keys.is_empty() {
            index.remove(name);
        }
    }
}
