//! What the loss of a checkpoint would cost, as a credit of logical time.
//!
//! An item expires at its last use plus its credit. So a valued checkpoint outlasts lesser ones
//! that were used after it, but not for ever.

use super::items::ItemId;

/// One use of a path; a tool round makes about six. Credits within a tick order a single path.
pub const TICK: u64 = 1 << 16;

/// Why checkpoints were taken at a position, as a set. The bits are stored in state files.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Kinds(pub u8);

impl Kinds {
    pub const SYSTEM_END: Self = Self(1);
    pub const USER_START: Self = Self(2);
    pub const BRANCH: Self = Self(4);
    pub const PERIODIC: Self = Self(8);
    pub const PROMPT_END: Self = Self(16);
    pub const THINKING_END: Self = Self(32);
    pub const REPLY_END: Self = Self(64);

    /// Whether the two sets have a kind in common.
    pub fn has(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    pub fn with(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// Where an inner checkpoint stands between its neighbours.
///
/// ```text
/// 0 ........ before ..... this ..... after ............ tip
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Spacing {
    pub before: usize,
    pub after: usize,
    pub tip: usize,
    /// The checkpoint at `after`.
    pub next: ItemId,
}

/// What a checkpoint is to the path that used it last, most valued first.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    /// The end of a system text that several conversations start from.
    Shared,
    /// The last checkpoint of a path, where its next round starts.
    Tip { position: usize },
    /// The end of the system text, or the start of the newest user message.
    Anchor,
    /// The newest prompt end or reply end, or where the newest reply's thinking ends.
    Recent,
    /// A point where paths that are both in use part.
    Fork,
    /// Any other. Those whose loss leaves the smallest gap for their distance from the tip go first.
    Inner(Spacing),
    /// On a branch that the client has replaced.
    LeftBehind { was_valued: bool },
}

impl Role {
    pub fn credit(self) -> u64 {
        // Steps of 256 ticks are some 40 rounds: that many conversations can take turns before
        // the oldest one's checkpoint counts for less than the newest one's of the next rank.
        match self {
            Self::Shared => 1536 * TICK,
            Self::Tip { position } => (1024 + 16 * u64::from(position.max(1).ilog2())) * TICK,
            Self::Anchor => 768 * TICK,
            Self::Recent => 736 * TICK,
            Self::Fork => 512 * TICK,
            Self::Inner(at) => {
                let gap = (at.after - at.before) as u64;
                128 * TICK + 256 * TICK * gap / (at.tip - at.before) as u64
            }
            Self::LeftBehind { was_valued: true } => 256 * TICK,
            Self::LeftBehind { was_valued: false } => 64 * TICK,
        }
    }

    /// Whether it is worth a file.
    pub fn is_durable(self) -> bool {
        self.credit() >= Self::Recent.credit()
    }
}

/// What lies between a checkpoint and the tip of its path.
#[derive(Default)]
pub struct Beyond {
    pub kinds: Kinds,
    /// Whether another path in use parts from this one before the next checkpoint.
    pub forks: bool,
}

/// The role of a checkpoint that is not the tip.
pub fn role_of(kinds: Kinds, beyond: &Beyond, in_preamble: bool, spacing: Spacing) -> Role {
    let newest = |kind| kinds.has(kind) && !beyond.kinds.has(kind);
    let ends_preamble = kinds.has(Kinds::SYSTEM_END) || (in_preamble && kinds.has(Kinds::BRANCH));
    if ends_preamble && beyond.forks {
        Role::Shared
    } else if ends_preamble || newest(Kinds::USER_START) {
        Role::Anchor
    } else if newest(Kinds::PROMPT_END)
        || newest(Kinds::REPLY_END)
        || (newest(Kinds::THINKING_END) && !beyond.kinds.has(Kinds::PROMPT_END))
    {
        Role::Recent
    } else if beyond.forks {
        Role::Fork
    } else {
        Role::Inner(spacing)
    }
}
