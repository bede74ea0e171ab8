//! Picks from a row of logits the few candidates that llama.cpp's samplers can choose among.
//!
//! Biases and penalties are applied here, with llama.cpp's own arithmetic, so that its samplers
//! give the token that they would have given for the whole row.

mod nucleus;
mod row;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};

use row::Row;

use crate::Token;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Candidate {
    pub token: Token,
    pub logit: f32,
}

/// Which tokens are candidates.
#[derive(Clone, Copy, Debug)]
pub enum Cut {
    /// At least the best so many, in the order of their ids.
    Best(usize),
    /// Those whose logit is at most so far below the best, in the order of their ids.
    Within(f32),
    /// Exactly those that top-p and then min-p leave, the best first.
    Nucleus { top_p: f32, min_p: f32 },
}

#[derive(Clone, Copy)]
pub struct Penalties {
    pub last_tokens: usize,
    pub repeat: f32,
    pub frequency: f32,
    pub presence: f32,
}

pub struct Picker {
    biases: BTreeMap<Token, f32>,
    penalties: Penalties,
    recent: VecDeque<Token>,
    counts: BTreeMap<Token, u32>,
}

impl Picker {
    pub fn new(biases: BTreeMap<Token, f32>, penalties: Penalties) -> Self {
        Self {
            biases,
            penalties,
            recent: VecDeque::new(),
            counts: BTreeMap::new(),
        }
    }

    /// Count a token for the penalties.
    pub fn accept(&mut self, token: Token) {
        self.recent.push_back(token);
        *self.counts.entry(token).or_default() += 1;
        if self.recent.len() > self.penalties.last_tokens
            && let Some(old) = self.recent.pop_front()
            && let Some(count) = self.counts.remove(&old)
            && count > 1
        {
            self.counts.insert(old, count - 1);
        }
    }

    /// Only tokens with a logit above minus infinity. If the biases ban them all, they give way.
    pub fn pick(&self, logits: &[f32], cut: Cut) -> Vec<Candidate> {
        let mut row = self.adjusted(logits, &self.biases);
        if row.best() == f32::NEG_INFINITY {
            row = self.adjusted(logits, &BTreeMap::new());
        }
        match cut {
            Cut::Best(count) => row.at_least(row.bound_of_best(count)),
            Cut::Within(distance) => row.at_least(row.best() - distance),
            Cut::Nucleus { top_p, min_p } => nucleus::pick(&row, top_p, min_p),
        }
    }

    fn adjusted<'a>(&self, logits: &'a [f32], biases: &BTreeMap<Token, f32>) -> Row<'a> {
        let mut row = Row::new(logits);
        for (&token, bias) in biases {
            row.change(token, |logit| logit + bias);
        }
        let Penalties {
            repeat,
            frequency,
            presence,
            ..
        } = self.penalties;
        for (&token, &count) in &self.counts {
            row.change(token, |logit| {
                let scaled = if logit <= 0.0 {
                    logit * repeat
                } else {
                    logit / repeat
                };
                scaled - (count as f32 * frequency + presence)
            });
        }
        row
    }
}
