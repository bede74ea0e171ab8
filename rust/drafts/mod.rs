//! Guesses at how a reply goes on, from the text that came before it, each with its chance.
//!
//! A `Drafter` belongs to one scope, and a `Reply` to one request. A reply is indexed apart while
//! it is written, so that parallel ones do not interleave, and joins the scope's text at its end.

mod acceptance;
mod corpus;
mod edits;
mod index;
#[cfg(test)]
mod tests;
mod trail;
mod vote;

use std::collections::VecDeque;

use acceptance::{Acceptance, Evidence};
use corpus::Corpus;
use edits::Edits;
use index::Index;
use trail::Trail;
use vote::{Ballot, LOOK_BACK};

use crate::Token;

/// A draft ends where it is less likely than this to be right so far.
const LEAST_CHANCE: f32 = 0.01;

#[derive(Default, Debug, PartialEq)]
pub struct Proposal {
    pub tokens: Vec<Token>,
    /// For each token, that it and all before it are right.
    pub chances: Vec<f32>,
}

pub struct Reply {
    /// The escaped text, then the end of the prompt, then the reply.
    own: Index,
    escaped_tokens: usize,
    /// Set if the reply must not depend on other requests.
    alone: Option<Alone>,
    /// What is left of the last proposal, however much of it was evaluated.
    expected: VecDeque<(Token, Evidence)>,
    trail: Trail,
    edits: Edits,
}

struct Alone {
    prompt: Index,
    acceptance: Acceptance,
}

pub struct Drafter {
    corpus: Corpus,
    acceptance: Acceptance,
    /// The prompt of the last reply that was alone, for its next round to extend.
    spare: Index,
    /// The tokens that end a reply. None is ever evaluated, so a draft stops before one.
    ends: Vec<Token>,
}

impl Drafter {
    /// It holds twice `generation_tokens` at most, and one request more for each.
    pub fn new(generation_tokens: usize, ends: Vec<Token>) -> Self {
        Self {
            corpus: Corpus::new(generation_tokens),
            acceptance: Acceptance::default(),
            spare: Index::default(),
            ends,
        }
    }

    pub fn size_bytes(&self) -> usize {
        size_of::<Self>() + self.corpus.size_bytes() + self.spare.size_bytes()
    }

    /// `escaped` is new text of the prompt, spelt as the reply would quote it. The proposals of a
    /// reply that `is_alone` depend on nothing but these tokens and its own.
    pub fn begin(&mut self, prompt: &[Token], escaped: &[Token], is_alone: bool) -> Reply {
        let mut own = Index::default();
        own.extend(escaped);
        own.end_text();
        own.extend(&prompt[prompt.len().saturating_sub(LOOK_BACK)..]);
        let alone = is_alone.then(|| {
            let mut index = std::mem::take(&mut self.spare);
            if !prompt.starts_with(index.tokens()) {
                index = Index::default();
            }
            index.extend(&prompt[index.tokens().len()..]);
            Alone {
                prompt: index,
                acceptance: Acceptance::default(),
            }
        });
        if !is_alone {
            self.corpus.read(prompt);
        }
        Reply {
            own,
            escaped_tokens: escaped.len(),
            alone,
            expected: VecDeque::new(),
            trail: Trail::default(),
            edits: Edits::default(),
        }
    }

    /// Up to `most` tokens, starting with those that a grammar forces.
    pub fn propose(&self, reply: &mut Reply, forced: &[Token], most: usize) -> Proposal {
        let own = reply.own.tokens();
        let recent = [&own[own.len().saturating_sub(LOOK_BACK)..], forced].concat();
        let (mut ballot, acceptance) = match &reply.alone {
            Some(alone) => (
                Ballot::new([&reply.own, &alone.prompt], &recent),
                &alone.acceptance,
            ),
            None => {
                let [newer, older] = self.corpus.indexes();
                (
                    Ballot::new([&reply.own, newer, older], &recent),
                    &self.acceptance,
                )
            }
        };
        if forced.is_empty() {
            ballot.resume(&reply.trail, own);
        }
        let forced = forced.iter().map(|&token| (token, Evidence::FORCED));
        let (mut proposal, mut chance) = (Proposal::default(), 1.0);
        reply.expected.clear();
        for (token, evidence) in forced
            .chain(std::iter::from_fn(|| ballot.next(&reply.edits)))
            .take_while(|(token, _)| !self.ends.contains(token))
            .take(most)
        {
            // Even so, it is checked against the sample: or a low rate could never rise again.
            reply.expected.push_back((token, evidence));
            chance *= acceptance.chance(evidence);
            if chance < LEAST_CHANCE {
                break;
            }
            proposal.tokens.push(token);
            proposal.chances.push(chance);
        }
        proposal
    }

    /// Add what was sampled, and learn from how it compares with the last proposal.
    pub fn extend(&mut self, reply: &mut Reply, tokens: &[Token]) {
        let acceptance = match &mut reply.alone {
            Some(alone) => &mut alone.acceptance,
            None => &mut self.acceptance,
        };
        for (at, &token) in (reply.own.tokens().len()..).zip(tokens) {
            reply.own.extend(&[token]);
            if let Some(edit) = reply.trail.take_edit(reply.own.tokens()) {
                reply.edits.add(edit);
            }
            let Some(&(expected, evidence)) = reply.expected.front() else {
                continue;
            };
            acceptance.note(evidence, token == expected);
            // An edit that was foreseen breaks the match with its source all the same.
            if token != expected || evidence.starts_an_edit() {
                let ahead = reply.expected.iter().map(|&(token, _)| token);
                reply.trail.break_off(at, evidence.length, ahead);
            }
            if token != expected {
                if evidence.starts_an_edit() {
                    reply.edits.keep_token(token);
                }
                reply.expected.clear();
            }
            reply.expected.pop_front();
        }
    }

    /// Keep a reply for later ones. `conversation` is its prompt and its tokens.
    pub fn keep(&mut self, reply: &mut Reply, conversation: &[Token]) {
        if let Some(alone) = &mut reply.alone {
            self.spare = std::mem::take(&mut alone.prompt);
            return;
        }
        self.corpus.read(conversation);
        if reply.escaped_tokens > 0 {
            self.corpus.add(&reply.own.tokens()[..reply.escaped_tokens]);
        }
    }
}
