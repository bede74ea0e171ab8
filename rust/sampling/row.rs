//! A row of logits in blocks, each with its maximum, so that one pass over it serves every search.

use std::collections::BTreeMap;

use super::Candidate;
use crate::Token;

const BLOCK: usize = 128;
/// As many independent lanes let the compiler use vector instructions.
pub const LANES: usize = 16;

pub struct Row<'a> {
    logits: &'a [f32],
    /// Copies of the blocks in which a logit was changed.
    changed: BTreeMap<usize, Vec<f32>>,
    maxima: Vec<f32>,
}

impl<'a> Row<'a> {
    pub fn new(logits: &'a [f32]) -> Self {
        Self {
            logits,
            changed: BTreeMap::new(),
            maxima: logits.chunks(BLOCK).map(maximum).collect(),
        }
    }

    pub fn change(&mut self, token: Token, change: impl Fn(f32) -> f32) {
        let at = token as usize;
        if at < self.logits.len() {
            let (index, own) = (at / BLOCK, self.own_block(at / BLOCK));
            let block = self.changed.entry(index).or_insert_with(|| own.to_vec());
            block[at % BLOCK] = change(block[at % BLOCK]);
            self.maxima[index] = maximum(block);
        }
    }

    pub fn best(&self) -> f32 {
        maximum(&self.maxima)
    }

    /// If `count` blocks each have a logit at or above a bound, the best `count` all reach it.
    pub fn bound_of_best(&self, count: usize) -> f32 {
        if !(1..=self.maxima.len()).contains(&count) {
            return f32::NEG_INFINITY;
        }
        let mut maxima = self.maxima.clone();
        *maxima
            .select_nth_unstable_by(count - 1, |a, b| b.total_cmp(a))
            .1
    }

    /// In the order of their ids. Minus infinity and NaN reach no bound.
    pub fn at_least(&self, bound: f32) -> Vec<Candidate> {
        let bound = bound.max(f32::MIN);
        self.blocks_reaching(bound)
            .flat_map(|(start, block)| block.iter().zip(start..))
            .filter(|&(&logit, _)| logit >= bound)
            .map(|(&logit, token)| Candidate { token, logit })
            .collect()
    }

    /// Each with its first token.
    pub fn blocks_reaching(&self, bound: f32) -> impl Iterator<Item = (Token, &[f32])> {
        let reaching = (0..self.maxima.len()).filter(move |&index| self.maxima[index] >= bound);
        reaching.map(|index| {
            let changed = self.changed.get(&index).map(Vec::as_slice);
            let block = changed.unwrap_or_else(|| self.own_block(index));
            ((index * BLOCK) as Token, block)
        })
    }

    pub fn token_count(&self) -> usize {
        self.logits.len()
    }

    fn own_block(&self, index: usize) -> &'a [f32] {
        &self.logits[index * BLOCK..self.logits.len().min((index + 1) * BLOCK)]
    }
}

fn maximum(logits: &[f32]) -> f32 {
    // Unlike `f32::max`, this is one instruction. It skips NaN too.
    let larger = |most: f32, &logit: &f32| if logit > most { logit } else { most };
    let (groups, rest) = logits.as_chunks::<LANES>();
    let mut lanes = [f32::NEG_INFINITY; LANES];
    for group in groups {
        for (lane, logit) in lanes.iter_mut().zip(group) {
            *lane = larger(*lane, logit);
        }
    }
    let mut width = LANES;
    while width > 1 {
        width /= 2;
        for lane in 0..width {
            lanes[lane] = larger(lanes[lane], &lanes[lane + width]);
        }
    }
    rest.iter().fold(lanes[0], larger)
}
