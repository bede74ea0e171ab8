//! The small changes that a reply has made to what it copies. One that was made once, such as a
//! new name, is likely to be made again.

use crate::Token;

const MOST_EDITS: usize = 16;

pub struct Edit {
    pub old: Vec<Token>,
    pub new: Vec<Token>,
}

/// The newest comes last.
#[derive(Default)]
pub struct Edits(Vec<Edit>);

impl Edits {
    pub fn add(&mut self, edit: Edit) {
        self.0.retain(|other| other.old != edit.old);
        if self.0.len() == MOST_EDITS {
            self.0.remove(0);
        }
        self.0.push(edit);
    }

    /// The reply has copied this token where an edit would have changed it.
    pub fn keep_token(&mut self, token: Token) {
        self.0.retain(|edit| edit.old[0] != token);
    }

    /// The longest whose old tokens `source` starts with.
    pub fn at(&self, source: &[Token]) -> Option<&Edit> {
        let fitting = self.0.iter().filter(|edit| source.starts_with(&edit.old));
        fitting.max_by_key(|edit| edit.old.len())
    }
}
