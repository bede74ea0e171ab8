//! Using a path renews its items, and gives each checkpoint its role on that path.

use super::worth::{Beyond, Spacing, TICK, role_of};
use super::{ItemId, Kinds, Layout, Role, StateIndex};
use crate::trie::{NodeId, Reach};

impl StateIndex {
    /// Counts as a use of the item and of everything before it.
    pub fn touch(&mut self, id: ItemId) {
        if let Some(item) = self.items.get(id) {
            self.touch_path(item.node);
        }
    }

    /// The same, and the item's end from now on also counts as `kinds`.
    pub fn mark(&mut self, id: ItemId, kinds: Kinds) {
        let Some(node) = self.items.get(id).map(|item| item.node) else {
            return;
        };
        let slot = &mut self.trie[node].payload;
        slot.kinds = slot.kinds.with(kinds);
        self.leave_behind(node, kinds);
        self.touch_path(node);
    }

    pub(super) fn touch_path(&mut self, last: NodeId) {
        self.clock += TICK;
        let now = self.clock;
        let path: Vec<NodeId> = self.trie.ancestry(last).collect();
        let mut roles = self.roles(&path).into_iter();
        let position = self.trie[last].end();
        let mut credit = match self.layout {
            Layout::Segments => Role::Tip { position }.credit(),
            _ => 0,
        };
        for node in path {
            let slot = &mut self.trie[node].payload;
            slot.left_behind = false;
            if let Some(id) = slot.checkpoint {
                let role = roles.next().expect("one role for each checkpoint");
                credit = credit.max(role.credit());
                self.items.update(id, |item| {
                    item.used = now;
                    item.set_role(role);
                });
            }
            if let Some(id) = slot.segment {
                self.items.update(id, |item| {
                    item.used = now;
                    // Another path may rest on it with more credit.
                    item.expiry = item.expiry.max(now + credit);
                });
            }
        }
    }

    /// The roles of the checkpoints on `path`. Both run from the tip to the root.
    fn roles(&self, path: &[NodeId]) -> Vec<Role> {
        let checkpoints: Vec<(ItemId, usize)> = (path.iter().map(|&id| &self.trie[id]))
            .filter_map(|node| Some((node.payload.checkpoint?, node.end())))
            .collect();
        let dialogue = Kinds::USER_START.with(Kinds::PROMPT_END);
        let preamble_end = (path.iter().rev().map(|&id| &self.trie[id]))
            .find(|node| node.payload.kinds.has(dialogue))
            .map_or(usize::MAX, |node| node.end());
        let mut roles = Vec::with_capacity(checkpoints.len());
        let mut beyond = Beyond::default();
        let mut came_from = None;
        for &id in path {
            let node = &self.trie[id];
            beyond.forks |= came_from.is_some_and(|child| self.rivals(id, child).next().is_some());
            if node.payload.checkpoint.is_some() {
                let (index, position) = (roles.len(), node.end());
                roles.push(if index == 0 {
                    Role::Tip { position }
                } else {
                    let (next, after) = checkpoints[index - 1];
                    let spacing = Spacing {
                        before: checkpoints.get(index + 1).map_or(0, |&(_, end)| end),
                        after,
                        tip: checkpoints[0].1,
                        next,
                    };
                    let in_preamble = position <= preamble_end;
                    role_of(node.payload.kinds, &beyond, in_preamble, spacing)
                });
                beyond.forks = false;
            }
            beyond.kinds = beyond.kinds.with(node.payload.kinds);
            came_from = Some(id);
        }
        roles
    }

    /// Tells the neighbours of a departing checkpoint that their loss would now leave a wider gap.
    pub(super) fn close_gap(&mut self, id: ItemId) {
        let item = self.items[id];
        let Some(Role::Inner(gone)) = item.role() else {
            return;
        };
        let previous = self.last_checkpoint(Reach {
            node: item.node,
            matched: self.end_of(id),
        });
        self.respace(gone.next, |at| at.before = at.before.min(gone.before));
        if let Some(previous) = previous {
            self.respace(previous, |at| {
                if at.next == id {
                    (at.after, at.next) = (gone.after.min(at.tip), gone.next);
                }
            });
        }
    }

    fn respace(&mut self, id: ItemId, change: impl FnOnce(&mut Spacing)) {
        self.items.update(id, |item| {
            if let Some(Role::Inner(mut spacing)) = item.role() {
                change(&mut spacing);
                item.set_role(Role::Inner(spacing));
            }
        });
    }
}
