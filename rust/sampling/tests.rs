//! `tests/llama/test_sampling.py` compares the whole of it with llama.cpp's samplers.

use super::nucleus::rough_exp;
use super::row::Row;

#[test]
fn the_rough_exponential_is_within_its_stated_error() {
    for step in 0..400_000 {
        let x = step as f32 * -1e-4;
        assert!((rough_exp(x) / x.exp() - 1.0).abs() < 1e-4, "{x}");
    }
    assert!(rough_exp(f32::NEG_INFINITY) < 1e-17);
}

#[test]
fn the_bound_keeps_the_best_tokens_and_few_others() {
    let mut random = fastrand::Rng::with_seed(0);
    for (size, count) in [(1, 1), (300, 2), (300, 40), (50_001, 20), (50_001, 40)] {
        let logits: Vec<f32> = (0..size).map(|_| random.f32()).collect();
        let row = Row::new(&logits);
        let kept = row.at_least(row.bound_of_best(count));
        let least = kept.iter().map(|one| one.logit).fold(1.0, f32::min);
        let reaching = logits.iter().filter(|&&logit| logit >= least).count();
        assert!(reaching == kept.len() && reaching >= count);
        assert!(size < 1000 || reaching < 2 * count);
    }
}
