//! Drafts from the conversation.

use pyo3::prelude::*;

use super::Tokens;
use crate::{Token, drafts};

#[pyclass]
pub struct DraftedReply(drafts::Reply);

#[pyclass]
pub struct Drafter(drafts::Drafter);

#[pymethods]
impl Drafter {
    #[new]
    fn new(generation_tokens: usize, ends: Vec<Token>) -> Self {
        Self(drafts::Drafter::new(generation_tokens, ends))
    }

    #[getter]
    fn size_bytes(&self) -> usize {
        self.0.size_bytes()
    }

    fn begin(&mut self, prompt: Tokens, escaped: Tokens, is_alone: bool) -> PyResult<DraftedReply> {
        let reply = self
            .0
            .begin(prompt.as_slice()?, escaped.as_slice()?, is_alone);
        Ok(DraftedReply(reply))
    }

    fn propose(
        &self,
        reply: &mut DraftedReply,
        forced: Vec<Token>,
        most: usize,
    ) -> (Vec<Token>, Vec<f32>) {
        let proposal = self.0.propose(&mut reply.0, &forced, most);
        (proposal.tokens, proposal.chances)
    }

    fn extend(&mut self, reply: &mut DraftedReply, tokens: Tokens) -> PyResult<()> {
        self.0.extend(&mut reply.0, tokens.as_slice()?);
        Ok(())
    }

    fn keep(&mut self, reply: &mut DraftedReply, conversation: Tokens) -> PyResult<()> {
        self.0.keep(&mut reply.0, conversation.as_slice()?);
        Ok(())
    }
}
