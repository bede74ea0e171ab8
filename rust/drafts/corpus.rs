//! All that one scope has sent and been sent, each part once, up to a bound.

use std::collections::HashSet;

use super::index::{Index, mix};
use super::vote::LOOK_BACK;
use crate::Token;

/// A conversation is recognised by the hash of its start, up to each multiple of this.
const BLOCK_TOKENS: usize = 16;

#[derive(Default)]
struct Generation {
    index: Index,
    starts: HashSet<u64>,
}

/// Two generations, of which the older is dropped whole when the newer is full.
pub struct Corpus {
    newer: Generation,
    older: Generation,
    generation_tokens: usize,
}

impl Corpus {
    pub fn new(generation_tokens: usize) -> Self {
        Self {
            newer: Generation::default(),
            older: Generation::default(),
            generation_tokens,
        }
    }

    pub fn indexes(&self) -> [&Index; 2] {
        [&self.newer.index, &self.older.index]
    }

    pub fn size_bytes(&self) -> usize {
        // A table has a control byte for each slot, and keeps an eighth of them free.
        let size = |of: &Generation| of.index.size_bytes() + of.starts.capacity() * 9 * 8 / 7;
        size(&self.newer) + size(&self.older)
    }

    /// Add what is new in a conversation.
    pub fn read(&mut self, conversation: &[Token]) {
        self.make_room();
        let (mut hash, mut held) = (0, 0);
        let mut is_new = false;
        for block in conversation.chunks_exact(BLOCK_TOKENS) {
            hash = mix(hash, block);
            is_new = is_new || !self.newer.starts.contains(&hash);
            if is_new {
                self.newer.starts.insert(hash);
            } else {
                held += BLOCK_TOKENS;
            }
        }
        self.append(conversation, held);
    }

    /// Add a text that is part of no conversation.
    pub fn add(&mut self, text: &[Token]) {
        self.make_room();
        self.append(text, 0);
    }

    fn append(&mut self, text: &[Token], held: usize) {
        let index = &mut self.newer.index;
        // Most often the index ends with what came before, and the text simply goes on.
        let longest = (held + BLOCK_TOKENS - 1).min(text.len());
        let ends_index = |&end: &usize| {
            end > 0
                && index
                    .tokens()
                    .ends_with(&text[end.saturating_sub(LOOK_BACK)..end])
        };
        if let Some(end) = (held..=longest).rev().find(ends_index) {
            index.extend(&text[end..]);
        } else if held < text.len() {
            index.end_text();
            index.extend(&text[held.saturating_sub(BLOCK_TOKENS)..]);
        }
    }

    fn make_room(&mut self) {
        if self.newer.index.tokens().len() >= self.generation_tokens {
            self.older = std::mem::take(&mut self.newer);
            // A conversation that goes on is read into the newer one, so that it is never lost.
            self.older.starts = HashSet::new();
        }
    }
}
