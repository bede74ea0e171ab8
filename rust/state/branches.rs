//! Telling a branch that the client has replaced from a conversation that merely begins alike.
//!
//! A template that drops old reasoning leaves a dead branch at every user turn, and an edit leaves
//! one too. Their tips would crowd out the living path's checkpoints. A wrong guess only lowers a
//! branch's credit until it is used again.

use std::mem::take;

use super::{Kinds, Role, StateIndex};
use crate::trie::NodeId;

/// A rewritten history can part from the old one this far before the old prompt's end, because
/// the generation prompt opened the thinking.
const OPENING_TOKENS: usize = 8;

impl StateIndex {
    /// Says that no fork made so far replaces its siblings. For a trie rebuilt from files.
    pub fn settle_forks(&mut self) {
        for slot in self.trie.payloads_mut() {
            slot.newly_forked = false;
        }
    }

    /// The siblings of `child` that are still in use.
    pub(super) fn rivals(&self, parent: NodeId, child: NodeId) -> impl Iterator<Item = NodeId> {
        (self.trie[parent].children())
            .filter(move |&other| other != child && !self.trie[other].payload.left_behind)
    }

    /// Judges the forks that were made on the way to `node`, once its `kinds` tell enough.
    pub(super) fn leave_behind(&mut self, node: NodeId, kinds: Kinds) {
        let in_prompt = Kinds::USER_START.with(Kinds::PROMPT_END);
        if !kinds.has(in_prompt.with(Kinds::REPLY_END)) {
            return;
        }
        let mut follows_a_prompt = false;
        for child in self
            .trie
            .ancestry(node)
            .collect::<Vec<_>>()
            .into_iter()
            .rev()
        {
            // A fork inside a reply is a retry, and the client may go on from either reply.
            if take(&mut self.trie[child].payload.newly_forked) && kinds.has(in_prompt) {
                let fork = self.trie[child].parent().expect("a root is no branch");
                let opening_end = self.trie[fork].end() + OPENING_TOKENS;
                for rival in self.rivals(fork, child).collect::<Vec<_>>() {
                    let rewritten = || self.ends_a_prompt_by(rival, opening_end);
                    if follows_a_prompt || (kinds.has(Kinds::USER_START) && rewritten()) {
                        self.demote(rival);
                    }
                }
            }
            follows_a_prompt |= self.trie[child].payload.kinds.has(Kinds::PROMPT_END);
        }
    }

    fn ends_a_prompt_by(&self, id: NodeId, position: usize) -> bool {
        let node = &self.trie[id];
        node.end() <= position
            && (node.payload.kinds.has(Kinds::PROMPT_END)
                || (node.children()).any(|child| self.ends_a_prompt_by(child, position)))
    }

    fn demote(&mut self, branch: NodeId) {
        self.trie[branch].payload.left_behind = true;
        for node in self.trie.subtree(branch) {
            if let Some(id) = self.trie[node].payload.checkpoint {
                self.items.update(id, |item| {
                    let was_valued = item.role().is_some_and(Role::is_durable);
                    item.set_role(Role::LeftBehind { was_valued });
                });
            }
        }
    }
}
