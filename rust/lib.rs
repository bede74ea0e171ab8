//! The structures behind Strata's cache. They hold tokens and sizes; Python holds the blobs.
//! Beside them are the index that drafts come from, the sampler's candidates, and the one scan that
//! every byte of a request goes through.

pub mod drafts;
pub mod forest;
pub mod json;
pub mod records;
pub mod sampling;
pub mod state;
pub mod trie;

#[cfg(feature = "python")]
mod py;
#[cfg(test)]
mod tests;

pub type Token = i32;

/// How many leading tokens the two share.
pub fn common_prefix(a: &[Token], b: &[Token]) -> usize {
    // Comparing slices is a `memcmp`, several times faster than a loop over tokens.
    const BLOCK: usize = 512;
    let mut shared = 0;
    for (left, right) in a.chunks(BLOCK).zip(b.chunks(BLOCK)) {
        let length = left.len().min(right.len());
        if left[..length] != right[..length] {
            return shared + left.iter().zip(right).take_while(|(x, y)| x == y).count();
        }
        shared += length;
    }
    shared
}
