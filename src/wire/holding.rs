//! Bytes that keep something else alive.

use bytes::Bytes;

/// Wraps `data` so that `guard` is dropped once the last copy of those bytes has been written or discarded.
pub(crate) fn holding(data: Bytes, guard: impl Send + 'static) -> Bytes {
    Bytes::from_owner(Holding { data, _guard: guard })
}

struct Holding<Guard> {
    data: Bytes,
    _guard: Guard,
}

impl<Guard> AsRef<[u8]> for Holding<Guard> {
    fn as_ref(&self) -> &[u8] {
        &self.data
    }
}
