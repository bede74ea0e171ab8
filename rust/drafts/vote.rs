//! From the places that match, the tokens most likely to come next.

use super::acceptance::Evidence;
use super::edits::{Edit, Edits};
use super::index::{Index, is_text};
use super::trail::{LEAST_COPIED, Trail};
use crate::Token;

/// A match is followed no further back than this.
pub const LOOK_BACK: usize = 64;

pub struct Place<'a> {
    pub after: &'a [Token],
    /// How many tokens before it are those of the reply, without a gap.
    pub matched: usize,
    /// How many more are, beyond a gap: a copy with one token changed is still a copy.
    pub resumed: usize,
}

impl Place<'_> {
    fn length(&self) -> usize {
        self.matched + self.resumed / 2
    }

    fn weight(&self) -> f32 {
        let length = (self.matched.min(LOOK_BACK) + self.resumed / 2) as f32;
        length * length * length
    }
}

pub struct Ballot<'a> {
    places: Vec<Place<'a>>,
    /// What is left of an edit's new tokens, the next one last.
    edited: Vec<(Token, Evidence)>,
}

impl<'a> Ballot<'a> {
    /// The newest text comes first, and wins a tie.
    pub fn new(indexes: impl IntoIterator<Item = &'a Index>, recent: &[Token]) -> Self {
        let recent = &recent[recent.len().saturating_sub(LOOK_BACK)..];
        let mut places = Vec::new();
        for index in indexes {
            index.places(recent, |before, after| {
                let mut same = (before.iter().rev().zip(recent.iter().rev())).map(|(a, b)| a == b);
                let matched = same.by_ref().take_while(|&same| same).count();
                let resumed = same.take_while(|&same| same).count();
                places.push(Place {
                    after,
                    matched,
                    resumed,
                });
            });
        }
        Self {
            places,
            edited: Vec::new(),
        }
    }

    /// Add the places at which a copy that broke off may have been taken up again.
    pub fn resume(&mut self, trail: &'a Trail, written: &[Token]) {
        self.places.extend(trail.places(written));
    }

    /// The winning token. Only the places that agree with it vote on the next.
    pub fn next(&mut self, edits: &Edits) -> Option<(Token, Evidence)> {
        if !self.edited.is_empty() {
            return self.edited.pop();
        }
        let mut votes: Vec<(Token, f32)> = Vec::new();
        for place in &self.places {
            match votes.iter_mut().find(|(token, _)| *token == place.after[0]) {
                Some((_, weight)) => *weight += place.weight(),
                None => votes.push((place.after[0], place.weight())),
            }
        }
        let &(token, weight) = votes.iter().rev().max_by(|a, b| a.1.total_cmp(&b.1))?;
        let total: f32 = votes.iter().map(|(_, weight)| weight).sum();
        self.places.retain(|place| place.after[0] == token);
        let longest = self.places.iter().max_by_key(|place| place.length())?;
        let length = longest.length();
        if let Some(edit) = edits.at(longest.after).filter(|_| length >= LEAST_COPIED) {
            self.repeat(edit, length);
            return self.edited.pop();
        }
        let evidence = Evidence::of_match(length, weight / total, self.places.len());
        self.places.retain_mut(|place| {
            place.after = &place.after[1..];
            place.matched += 1;
            is_text(place.after)
        });
        Some((token, evidence))
    }

    fn repeat(&mut self, edit: &Edit, length: usize) {
        self.places.retain_mut(|place| {
            place.after = place.after.strip_prefix(&edit.old[..]).unwrap_or_default();
            is_text(place.after)
        });
        for (index, &token) in edit.new.iter().enumerate().rev() {
            self.edited.push((token, Evidence::of_edit(length, index)));
        }
    }
}
