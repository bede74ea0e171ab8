//! The trie and the records against naive models, under seeded random operations.

use std::collections::BTreeSet;

use fastrand::Rng;

use crate::records::{Record, Records};
use crate::trie::{Payload, Trie};
use crate::{Token, common_prefix};

pub fn naive_prefix(a: &[Token], b: &[Token]) -> usize {
    a.iter().zip(b).take_while(|(x, y)| x == y).count()
}

/// Part of `base`, then a few tokens of a tiny alphabet, so that paths meet and part often.
pub fn variation(rng: &mut Rng, base: &[Token]) -> Vec<Token> {
    let kept = if rng.bool() {
        base.len()
    } else {
        rng.usize(..=base.len())
    };
    let mut tokens = base[..kept].to_vec();
    tokens.extend((0..rng.usize(..6)).map(|_| rng.i32(0..3)));
    tokens
}

#[test]
fn common_prefix_finds_the_first_difference_in_any_block() {
    let mut rng = Rng::with_seed(1);
    for _ in 0..2000 {
        let a: Vec<Token> = (0..rng.i32(0..1600)).collect();
        let b = variation(&mut rng, &a);
        assert_eq!(common_prefix(&a, &b), naive_prefix(&a, &b));
        assert_eq!(common_prefix(&b, &a), naive_prefix(&a, &b));
    }
}

impl Payload for () {
    fn first_part(&mut self) {}
}

#[test]
fn the_trie_agrees_with_a_set_of_sequences() {
    for seed in 0..100 {
        let mut rng = Rng::with_seed(seed);
        let mut trie = Trie::<()>::default();
        let mut model: BTreeSet<(u8, Vec<Token>)> = BTreeSet::new();
        for _ in 0..150 {
            let scope = rng.u8(..2);
            let base = rng.choice(&model).map_or(Vec::new(), |(_, t)| t.clone());
            let tokens = variation(&mut rng, &base);
            let stored = model.iter().filter(|(s, _)| *s == scope);
            let expected = stored.map(|(_, t)| naive_prefix(t, &tokens)).max();
            assert_eq!(trie.reach(&[scope], &tokens).map(|r| r.matched), expected);

            let node = trie.insert(&[scope], &tokens);
            let start = rng.usize(..=tokens.len());
            assert_eq!(trie.tokens(node, start), tokens[start..]);
            let (children, parent) = (trie[node].children().len(), trie[node].parent());
            match (children, parent) {
                (0, Some(parent)) if rng.bool() => {
                    model.remove(&(scope, tokens));
                    model.insert((scope, trie.tokens(parent, 0)));
                    trie.remove_leaf(node);
                }
                (1, Some(_)) if rng.bool() => {
                    model.remove(&(scope, tokens));
                    trie.merge_into_child(node);
                }
                _ => drop(model.insert((scope, tokens))),
            }
        }
    }
}

/// Every record with its whole sequence. A use renews all its ancestors on the spot.
#[derive(Default)]
struct NaiveRecords {
    entries: Vec<(Record, Vec<Token>, u64)>,
    clock: u64,
}

impl NaiveRecords {
    fn touch(&mut self, id: &str) {
        self.clock += 1;
        let mut next = Some(id.to_owned());
        while let Some(entry) = (self.entries.iter_mut()).find(|e| Some(&e.0.id) == next.as_ref()) {
            entry.2 = self.clock;
            next = entry.0.parent.clone();
        }
    }

    fn newest_first(&self) -> impl Iterator<Item = &Record> {
        self.entries.iter().rev().map(|entry| &entry.0)
    }

    fn shrink_to(&mut self, bound_bytes: usize) -> Vec<String> {
        let mut evicted = Vec::new();
        while self.newest_first().map(Record::size_bytes).sum::<usize>() > bound_bytes {
            let is_parent = |id| self.newest_first().any(|r| r.parent.as_ref() == Some(id));
            let leaves = (0..self.entries.len()).filter(|&i| !is_parent(&self.entries[i].0.id));
            let oldest = leaves.min_by_key(|&i| self.entries[i].2).unwrap();
            evicted.push(self.entries.remove(oldest).0.id);
        }
        evicted
    }
}

#[test]
fn records_agree_with_a_list() {
    for seed in 0..60 {
        let mut rng = Rng::with_seed(seed);
        let (mut records, mut model) = (Records::default(), NaiveRecords::default());
        for number in 0..200 {
            let parent = rng.choice(&model.entries).filter(|_| rng.u8(..5) > 0);
            let base = parent.map_or(Vec::new(), |entry| entry.1.clone());
            let parent = parent.map_or("gone".to_owned(), |entry| entry.0.id.clone());
            let tokens = variation(&mut rng, &base);
            let shared = records.shared_with(&parent, &tokens);
            assert_eq!(shared, naive_prefix(&base, &tokens));
            let record = Record {
                id: format!("r{number}"),
                scope: vec![rng.u8(..2)],
                history: vec![rng.u8(..10)],
                parent: Some(parent),
                shared,
                own: tokens[shared..].to_vec(),
                aliases: vec![format!("call{}", rng.u8(..20))],
                payload: vec![0; rng.usize(..300)],
            };
            assert!(records.insert(record.clone()));
            assert!(!records.insert(record.clone()));
            model.entries.push((record.clone(), tokens, 0));
            model.touch(&record.id);

            let (used, tokens, _) = rng.choice(&model.entries).unwrap().clone();
            for start in [0, tokens.len() / 2, tokens.len()] {
                assert_eq!(records.tokens(&used.id, start).unwrap(), tokens[start..]);
            }
            model.touch(&used.id);
            assert_eq!(records.shrink_to(20_000), model.shrink_to(20_000));

            let (history, scope) = ([rng.u8(..10)], [rng.u8(..2)]);
            let under = model.newest_first().filter(|r| r.history == history);
            assert!(records.under(&history).eq(under));
            for name in [
                format!("call{}", rng.u8(..20)),
                format!("r{}", rng.i32(0..=number)),
            ] {
                let answers = |r: &&Record| r.id == name || r.aliases.contains(&name);
                let expected = model
                    .newest_first()
                    .filter(answers)
                    .find(|r| r.scope == scope);
                assert_eq!(records.named(&scope, &name), expected);
            }
        }
        records.shrink_to(0);
        assert_eq!(records.size_bytes(), 0);
    }
}

#[test]
fn a_record_needs_the_tokens_that_it_leans_on() {
    let orphan = Record {
        parent: Some("gone".to_owned()),
        shared: 1,
        ..Record::default()
    };
    assert!(!Records::default().insert(orphan));
}
