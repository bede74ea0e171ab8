//! The state index against a flat list of items, under seeded random operations.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;

use super::*;
use crate::tests::{naive_prefix, variation};

const SCOPE: &[u8] = b"scope";
const LAYOUTS: [Layout; 3] = [
    Layout::Segments,
    Layout::SegmentsAndCheckpoints,
    Layout::Whole,
];

struct NaiveItem {
    tokens: Vec<Token>,
    /// `None` for a checkpoint.
    segment_start: Option<usize>,
    bytes: u64,
}

impl NaiveItem {
    fn is_under(&self, tokens: &[Token]) -> bool {
        (self.segment_start).is_some_and(|start| naive_prefix(&self.tokens, tokens) > start)
    }
}

struct Scenario {
    rng: Rng,
    index: StateIndex,
    model: BTreeMap<ItemId, NaiveItem>,
}

impl Scenario {
    fn some_tokens(&mut self) -> Vec<Token> {
        let base = self.rng.choice(self.model.values());
        variation(&mut self.rng, base.map_or(&[], |item| &item.tokens))
    }

    fn expected_match(&self, tokens: &[Token]) -> Match {
        let shared = self.model.values().map(|i| naive_prefix(&i.tokens, tokens));
        let held_tokens = shared.max().unwrap_or(0);
        let checkpoint = (self.model.iter())
            .filter(|(_, item)| item.segment_start.is_none() && tokens.starts_with(&item.tokens))
            .max_by_key(|(_, item)| item.tokens.len());
        let position = match self.index.layout {
            Layout::Segments => held_tokens,
            _ => checkpoint.map_or(0, |(_, item)| item.tokens.len()),
        };
        Match {
            held_tokens,
            position,
            checkpoint: checkpoint.map(|(&id, _)| id),
        }
    }

    fn segments_under(&self, tokens: &[Token]) -> BTreeSet<ItemId> {
        let segments = self.model.iter().filter(|(_, item)| item.is_under(tokens));
        segments.map(|(&id, _)| id).collect()
    }

    /// The item and all that rests on it.
    fn dependants(&self, id: ItemId) -> BTreeSet<ItemId> {
        (self.model.iter())
            .filter(|&(&other, item)| other == id || self.model[&id].is_under(&item.tokens))
            .map(|(&other, _)| other)
            .collect()
    }

    fn add(&mut self) {
        let (tokens, layout) = (self.some_tokens(), self.index.layout);
        let Match {
            held_tokens: held,
            position,
            ..
        } = self.expected_match(&tokens);
        let (added, fits, segment_start) = if self.rng.bool() {
            let start = self.rng.usize(..=held + 1);
            let fits = layout != Layout::Whole && start <= held && held < tokens.len();
            (
                self.index.add_segment(SCOPE, &tokens, start),
                fits,
                Some(held),
            )
        } else {
            let supported = layout == Layout::Whole || held == tokens.len();
            let kinds = Kinds(1 << self.rng.u8(..7));
            let added = self.index.add_checkpoint(SCOPE, &tokens, kinds);
            (added, supported && position < tokens.len(), None)
        };
        assert_eq!(added.is_some(), fits);
        if let Some(id) = added {
            let bytes = self.rng.u64(..100);
            self.index.set_ram_bytes(id, Some(bytes));
            let item = NaiveItem {
                tokens,
                segment_start,
                bytes,
            };
            self.model.insert(id, item);
        }
    }

    fn remove(&mut self, id: ItemId) {
        let expected = self.dependants(id);
        assert_eq!(BTreeSet::from_iter(self.index.remove(id)), expected);
        self.model.retain(|id, _| !expected.contains(id));
    }

    fn cut(&mut self) {
        let tokens = self.some_tokens();
        let (mut removed, mut shortened) = (BTreeSet::new(), None);
        for (&id, item) in &mut self.model {
            if tokens.is_empty() || !item.tokens.starts_with(&tokens) {
                continue;
            }
            if (item.segment_start).is_some_and(|start| start < tokens.len() - 1) {
                item.tokens.truncate(tokens.len() - 1);
                shortened = Some(id);
            } else {
                removed.insert(id);
            }
        }
        let (gone, shorter) = self.index.cut(SCOPE, &tokens);
        self.model.retain(|id, _| !removed.contains(id));
        assert_eq!((BTreeSet::from_iter(gone), shorter), (removed, shortened));
    }

    /// The victim is what a scan would choose, and takes nothing else with it.
    fn evict(&mut self) {
        let tokens = self.some_tokens();
        let mut pinned = self.segments_under(&tokens);
        pinned.extend(self.expected_match(&tokens).checkpoint);
        let pin = self.index.pin(SCOPE, &tokens);
        let victim = self.index.victim(Budget::RamBytes, None);
        self.index.unpin(pin);

        let rank = |id: ItemId| (pinned.contains(&id), self.index.items[id].expiry);
        assert_eq!(victim.map(rank), self.model.keys().copied().map(rank).min());
        if let Some(victim) = victim {
            assert_eq!(self.dependants(victim).len(), 1);
            self.remove(victim);
        }
    }

    fn check_queries(&mut self) {
        let tokens = self.some_tokens();
        let expected = self.expected_match(&tokens);
        assert_eq!(self.index.find(SCOPE, &tokens), expected);

        let from = self.rng.usize(..=tokens.len());
        let spans: Vec<Span> = (self.segments_under(&tokens).into_iter())
            .map(|segment| Span {
                segment,
                start: from.max(self.model[&segment].segment_start.unwrap()),
                end: naive_prefix(&self.model[&segment].tokens, &tokens),
            })
            .filter(|span| span.start < span.end)
            .collect();
        assert_eq!(self.index.spans(SCOPE, &tokens, from), spans);
    }

    fn check_items(&self) {
        let bytes: u64 = self.model.values().map(|item| item.bytes).sum();
        assert_eq!(self.index.total(Budget::RamBytes), bytes);
        let unsaved = self.index.unsaved();
        for (&id, item) in &self.model {
            let place = self.index.placement(id).unwrap();
            let base = place.base.map_or(&[][..], |base| &self.model[&base].tokens);
            assert_eq!([&base[..place.start], &place.tokens].concat(), item.tokens);
            if let Some(base) = place.base {
                assert!(self.index.items[base].expiry >= self.index.items[id].expiry);
            }
            if let Some(turn) = unsaved.iter().position(|&other| other == id) {
                assert!(
                    place
                        .base
                        .is_none_or(|base| unsaved[..turn].contains(&base))
                );
            }
        }
    }
}

#[test]
fn the_index_agrees_with_a_list_and_leaks_nothing() {
    for (seed, layout) in (0..150).zip(LAYOUTS.into_iter().cycle()) {
        let mut scenario = Scenario {
            rng: Rng::with_seed(seed),
            index: StateIndex::new(layout),
            model: BTreeMap::new(),
        };
        for _ in 0..200 {
            let some_item = scenario.rng.choice(scenario.model.keys().copied());
            match (scenario.rng.u8(..20), some_item) {
                (0, Some(id)) => scenario.remove(id),
                (1..=2, _) => scenario.evict(),
                (3..=5, Some(id)) => scenario.index.mark(id, Kinds(1 << scenario.rng.u8(..7))),
                (6, _) => scenario.cut(),
                _ => scenario.add(),
            }
            scenario.check_queries();
            scenario.check_items();
        }
        while !scenario.model.is_empty() {
            scenario.evict();
        }
        assert_eq!(scenario.index.trie.node_count(), 0, "seed {seed}");
    }
}

#[test]
fn equal_paths_go_in_the_order_of_their_last_use() {
    for layout in LAYOUTS {
        let mut rng = Rng::with_seed(1);
        let mut index = StateIndex::new(layout);
        let mut model = Vec::new();
        for number in 0..500 {
            let tokens = [number; 4];
            let segment = index.add_segment(SCOPE, &tokens, 0);
            let checkpoint = index.add_checkpoint(SCOPE, &tokens, Kinds::REPLY_END);
            let tip = checkpoint.or(segment).unwrap();
            index.set_ram_bytes(tip, Some(1));
            model.push(tip);
            let used = model.remove(rng.usize(..model.len()));
            index.touch(used);
            model.push(used);
            if model.len() > 20 {
                let oldest = model.remove(0);
                assert_eq!(index.victim(Budget::RamBytes, None), Some(oldest));
                index.remove(oldest);
            }
        }
    }
}

#[test]
fn forks_that_are_gone_leave_no_nodes() {
    let mut index = StateIndex::new(Layout::Segments);
    let trunk: Vec<Token> = (0..100).collect();
    index.add_segment(SCOPE, &trunk, 0);
    for at in 1..100 {
        let fork = index.add_segment(SCOPE, &[&trunk[..at], &[-1]].concat(), at);
        index.remove(fork.unwrap());
    }
    assert_eq!(index.trie.node_count(), 2);
}
