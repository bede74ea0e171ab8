//! How often a proposed token was the one sampled, by the kind of evidence for it.

/// The least length of each class of matches.
const LENGTHS: [usize; 10] = [1, 2, 3, 4, 6, 8, 12, 16, 32, 64];
/// The least share of the vote of each class, and the share that it is taken to have.
const SHARES: [(f32, f32); 3] = [(0.0, 0.45), (0.6, 0.75), (0.9, 1.0)];
/// The classes that follow those of matches.
const FORCED: usize = LENGTHS.len() * SHARES.len() * 2;
const EDIT_START: usize = FORCED + 1;
const EDIT_REST: usize = FORCED + 2;
const CLASSES: usize = FORCED + 3;
/// The first guess counts as so many trials.
const GUESS_TRIALS: f32 = 8.0;
/// Older trials fade, so that the rate follows about so many.
const WINDOW_TRIALS: f32 = 128.0;

#[derive(Clone, Copy)]
pub struct Evidence {
    class: usize,
    guess: f32,
    /// Of the longest match that voted for the token.
    pub length: usize,
}

impl Evidence {
    /// A grammar forces the text, though the model may cut it into other tokens.
    pub const FORCED: Self = Self {
        class: FORCED,
        guess: 0.97,
        length: 0,
    };

    /// For the token at `index` of an edit that is made again.
    pub fn of_edit(length: usize, index: usize) -> Self {
        Self {
            class: if index == 0 { EDIT_START } else { EDIT_REST },
            guess: if index == 0 { 0.8 } else { 0.9 },
            length,
        }
    }

    pub fn starts_an_edit(self) -> bool {
        self.class == EDIT_START
    }

    pub fn of_match(length: usize, share: f32, places: usize) -> Self {
        let by_length = LENGTHS.partition_point(|&least| least <= length) - 1;
        let by_share = SHARES.partition_point(|&(least, _)| least <= share) - 1;
        let class = (by_length * SHARES.len() + by_share) * 2 + usize::from(places > 1);
        // If a run of n tokens has held, it is taken to end here with a chance of about 1.5 in n.
        let least = LENGTHS[by_length] as f32;
        let guess = SHARES[by_share].1 * (least - 0.5) / (least + 1.0);
        Self {
            class,
            guess,
            length,
        }
    }
}

#[derive(Clone, Copy, Default)]
struct Tally {
    hits: f32,
    trials: f32,
}

pub struct Acceptance([Tally; CLASSES]);

impl Default for Acceptance {
    fn default() -> Self {
        Self([Tally::default(); CLASSES])
    }
}

impl Acceptance {
    pub fn chance(&self, evidence: Evidence) -> f32 {
        let Tally { hits, trials } = self.0[evidence.class];
        (hits + GUESS_TRIALS * evidence.guess) / (trials + GUESS_TRIALS)
    }

    pub fn note(&mut self, evidence: Evidence, is_hit: bool) {
        let tally = &mut self.0[evidence.class];
        let kept = 1.0 - 1.0 / WINDOW_TRIALS;
        tally.hits = tally.hits * kept + f32::from(is_hit);
        tally.trials = tally.trials * kept + 1.0;
    }
}
