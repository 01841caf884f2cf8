//! Buffers that keep only the start of what passes.

/// Appends as much of `bytes` as leaves `buffer` within `limit`.
pub fn keep(buffer: &mut Vec<u8>, bytes: &[u8], limit: usize) {
    let room = limit.saturating_sub(buffer.len());
    buffer.extend_from_slice(&bytes[..bytes.len().min(room)]);
}
