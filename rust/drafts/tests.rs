use super::*;

const END: Token = 3_000_000;

fn text(length: usize, seed: u64) -> Vec<Token> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..length).map(|_| random.i32(0..150_000)).collect()
}

/// What is proposed after `written`, in a reply to `prompt`.
fn after(drafter: &mut Drafter, prompt: &[Token], written: &[Token], is_alone: bool) -> Proposal {
    let mut reply = drafter.begin(prompt, &[], is_alone);
    drafter.extend(&mut reply, written);
    drafter.propose(&mut reply, &[], 8)
}

fn converse(drafter: &mut Drafter, prompt: &[Token], written: &[Token], is_alone: bool) {
    let mut reply = drafter.begin(prompt, &[], is_alone);
    for token in written {
        drafter.propose(&mut reply, &[], 8);
        drafter.extend(&mut reply, &[*token]);
    }
    drafter.keep(&mut reply, &[prompt, written].concat());
}

#[test]
fn it_copies_from_the_prompt_the_reply_and_earlier_replies() {
    let (prompt, own, earlier) = (text(500, 1), text(50, 2), text(50, 3));
    let mut drafter = Drafter::new(10_000, vec![END]);
    converse(&mut drafter, &text(20, 4), &earlier, false);
    for source in [&prompt, &own, &earlier] {
        let written = [&own, &source[10..30]].concat();
        assert_eq!(
            after(&mut drafter, &prompt, &written, false).tokens,
            source[30..38]
        );
    }
    assert!(
        after(&mut drafter, &prompt, &[200_000], false)
            .tokens
            .is_empty()
    );
}

#[test]
fn a_long_match_beats_many_newer_short_ones() {
    let source = text(40, 1);
    let decoys = (0..200).flat_map(|n| [200_000 + n, source[18], source[19], 7]);
    let prompt: Vec<_> = source.iter().copied().chain(decoys).collect();
    assert_eq!(
        after(
            &mut Drafter::new(10_000, vec![END]),
            &prompt,
            &source[..20],
            false
        )
        .tokens,
        source[20..28]
    );
}

#[test]
fn a_draft_does_not_run_from_one_conversation_into_another() {
    let (first, mut drafter) = (text(40, 1), Drafter::new(10_000, vec![END]));
    converse(&mut drafter, &first, &[], false);
    assert_eq!(
        after(&mut drafter, &text(40, 2), &first[..37], false).tokens,
        first[37..]
    );
}

#[test]
fn forced_tokens_come_first_and_matching_goes_on_behind_them() {
    let (prompt, mut drafter) = (text(200, 1), Drafter::new(10_000, vec![END]));
    let mut reply = drafter.begin(&prompt, &[], false);
    let proposal = drafter.propose(&mut reply, &prompt[10..22], 16);
    assert_eq!(proposal.tokens, prompt[10..26]);
    assert!(proposal.chances[0] > 0.95 && proposal.chances.is_sorted_by(|a, b| a > b));
}

#[test]
fn chances_follow_what_was_sampled() {
    let prompt = text(5000, 1);
    let chance = |written: Vec<Token>| {
        let mut drafter = Drafter::new(100_000, vec![END]);
        converse(&mut drafter, &prompt, &written, false);
        after(&mut drafter, &prompt, &prompt[4500..4502], false).chances[0]
    };
    let pieces = |length| {
        (0..200)
            .flat_map(|n| &prompt[20 * n..][..length])
            .copied()
            .collect()
    };
    assert!(chance(pieces(2)) < 0.1);
    assert!(chance(pieces(10)) > 0.9);
}

#[test]
fn a_reply_that_is_alone_is_the_same_whatever_came_before() {
    let (prompt, secret) = (text(3000, 1), text(50, 2));
    let mut used = Drafter::new(10_000, vec![END]);
    converse(&mut used, &prompt, &secret, false);
    converse(&mut used, &prompt[..700], &secret, true);
    for written in [&secret[..20], &prompt[100..103]] {
        let fresh = after(&mut Drafter::new(10_000, vec![END]), &prompt, written, true);
        assert_eq!(after(&mut used, &prompt, written, true), fresh);
    }
}

#[test]
fn rounds_of_interleaved_conversations_are_indexed_about_once() {
    let (conversations, mut drafter) = (
        [text(30_000, 1), text(30_000, 2)],
        Drafter::new(1 << 20, vec![END]),
    );
    for end in (301..30_000).step_by(301) {
        for tokens in &conversations {
            converse(
                &mut drafter,
                &tokens[..end - 20],
                &tokens[end - 20..end],
                false,
            );
        }
    }
    assert!(drafter.corpus.indexes()[0].tokens().len() < 66_000);
    for at in (20..29_000).step_by(7) {
        let written = &conversations[0][at - 20..at];
        let proposal = after(&mut drafter, &conversations[0][..16], written, false);
        assert_eq!(proposal.tokens[0], conversations[0][at]);
    }
}

#[test]
fn memory_is_under_64_bytes_a_token_and_grows_in_proportion() {
    let tokens = text(1_000_000, 1);
    let size = |length: usize| {
        let mut drafter = Drafter::new(1 << 21, vec![END]);
        for end in (1..=100).map(|round| round * length / 100) {
            drafter.begin(&tokens[..end], &[], false);
        }
        drafter.size_bytes()
    };
    assert!(size(100_000) < 64 * 100_000);
    assert!(size(1_000_000) <= 12 * size(100_000));
}

#[test]
fn old_text_goes_and_a_conversation_that_goes_on_stays() {
    let (old, kept, mut drafter) = (
        text(100, 100),
        text(100, 101),
        Drafter::new(2000, vec![END]),
    );
    converse(&mut drafter, &old, &[], false);
    for seed in 0..100 {
        converse(&mut drafter, &text(500, seed), &[], false);
        assert_eq!(
            after(&mut drafter, &kept, &kept[..20], false).tokens,
            kept[20..28]
        );
        assert!(drafter.size_bytes() < 64 * 2 * 2600);
    }
    assert_ne!(
        after(&mut drafter, &kept, &old[..20], false).tokens,
        old[20..28]
    );
}

#[test]
fn a_copy_is_taken_up_one_token_after_an_edit() {
    let (mut source, mut drafter) = (text(200, 1), Drafter::new(10_000, vec![END]));
    // Newer places have the same token, followed by others.
    let decoys: Vec<Token> = (0..40).flat_map(|i| [source[53], 1_000_000 + i]).collect();
    source.extend(decoys);
    let mut reply = drafter.begin(&source, &[], false);
    drafter.extend(&mut reply, &source[..50]);
    drafter.propose(&mut reply, &[], 63);
    drafter.extend(&mut reply, &[2_000_000, 2_000_001, source[53]]);
    let proposal = drafter.propose(&mut reply, &[], 8);
    assert_eq!(proposal.tokens, source[54..62]);
    assert!(proposal.chances[0] > 0.8);
}

#[test]
fn a_draft_stops_before_the_end_of_a_turn() {
    let prompt = [text(40, 1), vec![END], text(40, 2)].concat();
    let mut drafter = Drafter::new(10_000, vec![END]);
    assert_eq!(
        after(&mut drafter, &prompt, &prompt[..37], false).tokens,
        prompt[37..40]
    );
}

/// Each text is written in turn, after a proposal. Gives the proposal that follows.
fn after_passes(source: &[Token], passes: &[&[Token]]) -> Vec<Token> {
    let mut drafter = Drafter::new(10_000, vec![END]);
    let mut reply = drafter.begin(source, &[], false);
    for written in passes {
        drafter.propose(&mut reply, &[], 63);
        drafter.extend(&mut reply, written);
    }
    drafter.propose(&mut reply, &[], 20).tokens
}

#[test]
fn an_edit_is_proposed_again_until_the_reply_leaves_it_out() {
    let (old, new) = (
        &[1_000_000, 1_000_001][..],
        &[2_000_000, 2_000_001, 2_000_002][..],
    );
    let texts = [0, 1, 2, 3].map(|seed| text(10 + 20 * usize::from(seed == 0), seed));
    let [a, b, c, d] = texts.each_ref().map(Vec::as_slice);
    let source = [a, old, b, old, c, old, d].concat();
    let once = after_passes(&source, &[a, new, &b[..5]]);
    assert_eq!(once, [&b[5..], new, c, &new[..2]].concat());
    let twice = after_passes(&source, &[a, new, b, new]);
    assert_eq!(twice, [c, new, &d[..7]].concat());
    let left_out = after_passes(&source, &[a, new, b, old, &c[..8]]);
    assert_eq!(left_out[..14], [&c[8..], old, d].concat());
}
