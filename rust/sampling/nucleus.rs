//! Top-p over a whole row, without an exact exponential for every token.
//!
//! llama.cpp divides by a sum that it adds up in single precision, one token after another. A quick
//! estimate gives bounds on that sum. Nearly always both bounds cut at the same token; only if they
//! do not is the sum computed in llama.cpp's way.

use super::Candidate;
use super::row::{LANES, Row};

/// A token this far below the best is left out of the estimate.
const NEGLIGIBLE: f32 = 22.0;
/// Of `rough_exp`, and of adding its results up.
const RELATIVE_ERROR: f32 = 2e-4;

pub fn pick(row: &Row, top_p: f32, min_p: f32) -> Vec<Candidate> {
    let best = row.best();
    let (low, high) = bounds_of_sum(row, best);
    let floor = best + min_p.max(0.0).ln();
    let mut distance = 4.0;
    loop {
        let bound = floor.max(best - distance);
        let mut candidates = row.at_least(bound);
        candidates.sort_unstable_by(|a, b| b.logit.total_cmp(&a.logit));
        let kept = |sum: f32| {
            let mut mass = 0.0;
            let last = candidates.iter().position(|candidate| {
                mass += (candidate.logit - best).exp() / sum;
                mass >= top_p
            });
            last.map(|last| last + 1)
        };
        let most = kept(high);
        if most.is_some() || bound == floor || distance == f32::INFINITY {
            let is_certain = kept(low) == most;
            let count = if is_certain {
                most
            } else {
                kept(exact_sum(row, best))
            };
            candidates.truncate(count.unwrap_or(usize::MAX));
            return candidates;
        }
        distance = if distance < NEGLIGIBLE {
            distance + 3.0
        } else {
            f32::INFINITY
        };
    }
}

fn exact_sum(row: &Row, best: f32) -> f32 {
    let logits = row.blocks_reaching(f32::MIN).flat_map(|(_, block)| block);
    logits.fold(0.0, |sum, logit| sum + (logit - best).exp())
}

fn bounds_of_sum(row: &Row, best: f32) -> (f32, f32) {
    // Adding a term errs by no more than the term, nor than half a unit in the sum's last place.
    let error_of = |term: f32| {
        let most = f32::EPSILON / 2.0;
        if term < most { term } else { most }
    };
    let (mut sum, mut error) = (0.0_f64, 0.0_f64);
    for (_, block) in row.blocks_reaching(best - NEGLIGIBLE) {
        let (groups, rest) = block.as_chunks::<LANES>();
        let (mut sums, mut errors) = ([0.0; LANES], [0.0; LANES]);
        let mut add = |group: &[f32]| {
            for ((sum, error), logit) in sums.iter_mut().zip(&mut errors).zip(group) {
                let term = rough_exp(logit - best);
                *sum += term;
                *error += error_of(term);
            }
        };
        groups.iter().for_each(|group| add(group));
        add(rest);
        sum += f64::from(sums.iter().sum::<f32>());
        error += f64::from(errors.iter().sum::<f32>());
    }
    let left_out = 2.0 * row.token_count() as f32 * (-NEGLIGIBLE).exp();
    let spread = error as f32 + left_out + RELATIVE_ERROR;
    (sum as f32 * (1.0 - spread), sum as f32 * (1.0 + spread))
}

/// For `x` at or below zero: two to the nearest whole power, times a series for the rest.
pub fn rough_exp(x: f32) -> f32 {
    // Adding this rounds to a whole number, and leaves that in the lowest bits.
    const ROUNDER: f32 = 1.5 * (1 << 23) as f32;
    let x = if x > -40.0 { x } else { -40.0 };
    let shifted = x * std::f32::consts::LOG2_E + ROUNDER;
    let rest = x - (shifted - ROUNDER) * std::f32::consts::LN_2;
    let series = 1.0 + rest * (1.0 + rest * (0.5 + rest * (1.0 / 6.0 + rest * (1.0 / 24.0))));
    f32::from_bits(series.to_bits().wrapping_add(shifted.to_bits() << 23))
}
