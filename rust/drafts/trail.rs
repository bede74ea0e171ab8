//! Where a copy broke off. After a small edit it goes on close by, so that one matching token
//! there says as much as many would elsewhere.
//!
//! ```text
//! source   ... copied | old   | matched | after
//! reply    ... copied | new     | matched |
//! ```

use super::edits::Edit;
use super::vote::{LOOK_BACK, Place};
use crate::Token;

/// A shorter match was no copy.
pub const LEAST_COPIED: usize = 4;
/// The most tokens of old text, and of new, in an edit.
const EDIT_TOKENS: usize = 12;
/// The same, in one that may be made again.
const REPEATED_TOKENS: usize = 4;
/// So many tokens show where the copy goes on.
const SURE_TOKENS: usize = 2;

#[derive(Default)]
pub struct Trail {
    /// The source, from the break on.
    ahead: Vec<Token>,
    copied: usize,
    /// The length of the reply at the break.
    broke_at: usize,
    has_given_edit: bool,
}

impl Trail {
    pub fn break_off(&mut self, at: usize, copied: usize, ahead: impl Iterator<Item = Token>) {
        if copied >= LEAST_COPIED {
            *self = Self {
                ahead: ahead.collect(),
                copied: copied.min(LOOK_BACK),
                broke_at: at,
                has_given_edit: false,
            };
        }
    }

    /// What was replaced at the break, as soon as the copy has gone on behind it.
    pub fn take_edit(&mut self, written: &[Token]) -> Option<Edit> {
        let since = &written[self.broke_at..];
        let (new, matched) = since.split_last_chunk::<SURE_TOKENS>()?;
        if self.has_given_edit || !(1..=REPEATED_TOKENS).contains(&new.len()) {
            return None;
        }
        let places = self.ahead.windows(SURE_TOKENS).skip(1);
        let old = &self.ahead[..=places.take(REPEATED_TOKENS).position(|p| p == matched)?];
        self.has_given_edit = true;
        (old[0] != new[0]).then(|| Edit {
            old: old.to_vec(),
            new: new.to_vec(),
        })
    }

    pub fn places<'a>(&'a self, written: &[Token]) -> impl Iterator<Item = Place<'a>> {
        let since = &written[self.broke_at..];
        (1..self.ahead.len()).filter_map(move |position| {
            let (before, after) = self.ahead.split_at(position);
            let pairs = before.iter().rev().zip(since.iter().rev());
            let matched = pairs.take_while(|(a, b)| a == b).count();
            let edit = position.max(since.len()) - matched;
            (matched > 0 && edit <= EDIT_TOKENS).then(|| Place {
                after,
                matched,
                resumed: self.copied * 12 / (8 + edit),
            })
        })
    }
}
