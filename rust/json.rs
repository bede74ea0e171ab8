//! How large a JSON text would be once decoded, found without building any value.

use memchr::memchr2;

#[derive(Debug, Default, PartialEq)]
pub struct Shape {
    pub depth: usize,
    /// Those inside arrays and objects. An empty array or object counts as holding one.
    pub values: usize,
}

/// The text need not be valid: the shape covers at least what a parser would get through.
pub fn shape(mut text: &[u8]) -> Shape {
    let (mut shape, mut depth) = (Shape::default(), 0_usize);
    while let [byte, rest @ ..] = text {
        text = rest;
        match byte {
            b'"' => text = after_string(text),
            b'[' | b'{' => {
                depth += 1;
                shape.depth = shape.depth.max(depth);
                shape.values += 1;
            }
            b']' | b'}' => depth = depth.saturating_sub(1),
            b',' => shape.values += 1,
            _ => {}
        }
    }
    shape
}

fn after_string(mut text: &[u8]) -> &[u8] {
    while let Some(at) = memchr2(b'"', b'\\', text) {
        if text[at] == b'"' {
            return &text[at + 1..];
        }
        text = text.get(at + 2..).unwrap_or_default();
    }
    &[]
}
