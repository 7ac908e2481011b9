//! SHA-256, for cache keys and for names.

/// Returns the SHA-256 of `bytes`.
pub fn sha256(bytes: &[u8]) -> [u8; 32] {
    let mut hash = [0; 32];
    hash.copy_from_slice(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, bytes).as_ref());
    hash
}

/// Returns 128 bits of SHA-256 in hexadecimal: a name for any bytes that suits files and API objects.
pub(crate) fn short_digest(bytes: &[u8]) -> String {
    let head = sha256(bytes).into_iter().take(16).fold(0u128, |head, byte| head << 8 | u128::from(byte));
    format!("{head:032x}")
}
