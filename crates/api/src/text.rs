//! Text helpers that the resources need: hashes for names, ages, and messages that fit in a status.

use sha2::{Digest, Sha256};

pub fn sha256_hex(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(Sha256::digest(bytes))
}

/// Shortens the text to at most `limit` bytes. Text that was cut ends in `...`.
pub fn abbreviate(text: &str, limit: usize) -> String {
    match text.len() <= limit {
        true => text.to_owned(),
        false => format!(
            "{}...",
            &text[..text.floor_char_boundary(limit.saturating_sub(3))]
        ),
    }
}

/// Writes an age in the largest unit that keeps it readable, as kubectl does.
pub fn format_age(seconds: u64) -> String {
    match seconds {
        0..120 => format!("{seconds}s"),
        120..7200 => format!("{}m", seconds / 60),
        7200..172_800 => format!("{}h", seconds / 3600),
        _ => format!("{}d", seconds / 86_400),
    }
}

/// Writes a size for people, in the largest unit that it fills.
pub fn show_bytes(bytes: u64) -> String {
    let power = (bytes.max(1).ilog(1024) as usize).clamp(1, 6);
    let amount = bytes as f64 / (1_u64 << (10 * power)) as f64;
    format!(
        "{amount:.1}{}",
        ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"][power - 1]
    )
}
