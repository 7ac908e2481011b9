//! Following a tar archive as it passes, to know where a reader would notice that it is cut.

const BLOCK: usize = 512;
const SIZE_FIELD: std::ops::Range<usize> = 124..136;

/// How far an archive has come.
#[derive(Clone, Default)]
pub(super) struct TarPosition {
    offset: u64,
    /// The part of a header that has passed.
    header: Vec<u8>,
    /// Where the last entry's content ends. Padding follows, up to the next block.
    content_end: u64,
    /// A header had no size: the archive has ended, or is no archive.
    is_lost: bool,
}

impl TarPosition {
    pub(super) fn offset(&self) -> u64 {
        self.offset
    }

    /// Says whether a header or a file's content is incomplete.
    pub(super) fn is_inside_an_entry(&self) -> bool {
        !self.is_lost && (!self.header.is_empty() || self.offset < self.content_end)
    }

    pub(super) fn advance(&mut self, mut bytes: &[u8]) {
        let end = self.offset + bytes.len() as u64;
        while !bytes.is_empty() && !self.is_lost {
            let to_header = self.content_end.next_multiple_of(BLOCK as u64).saturating_sub(self.offset);
            let rest = bytes.get(usize::try_from(to_header).unwrap_or(usize::MAX)..).unwrap_or_default();
            let (part, rest) = rest.split_at(rest.len().min(BLOCK - self.header.len()));
            self.header.extend_from_slice(part);
            (self.offset, bytes) = (end - rest.len() as u64, rest);
            if self.header.len() == BLOCK {
                let size = size_in(&std::mem::take(&mut self.header));
                (self.content_end, self.is_lost) = (self.offset + size.unwrap_or(0), size.is_none());
            }
        }
        self.offset = end;
    }
}

/// The size is in octal. From 8 GiB it is binary, which the first bit marks.
fn size_in(header: &[u8]) -> Option<u64> {
    match header.get(SIZE_FIELD)? {
        [0x80, 0, 0, 0, 0, binary @ ..] => Some(binary.iter().fold(0, |size, byte| size << 8 | u64::from(*byte))),
        octal => u64::from_str_radix(str::from_utf8(octal).ok()?.trim_matches([' ', '\0']), 8).ok(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn header(size: &[u8; 12]) -> Vec<u8> {
        [&[b'x'; 124][..], size, &[0; 376]].concat()
    }

    #[test]
    fn a_cut_is_noticed_in_headers_and_content_however_the_bytes_arrive() {
        // A file of 520 bytes, an empty one, one of 3 bytes with a binary size, and the end.
        let (long, empty) = (header(b"00000001010\0"), header(b"          0 "));
        let binary = header(&[0x80, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 3]);
        let archive = [long, vec![1; 1024], empty, binary, vec![1; 512], vec![0; 1024]].concat();
        let inside = [1..1032, 1537..2048, 2049..2563, 3073..3584];
        for step in [1, 7, 512, 700, 4096] {
            let mut position = TarPosition::default();
            for bytes in archive.chunks(step) {
                position.advance(bytes);
                let offset = position.offset();
                assert_eq!(position.is_inside_an_entry(), inside.iter().any(|it| it.contains(&offset)), "{offset}");
            }
            assert_eq!(position.offset(), archive.len() as u64);
        }
    }
}
