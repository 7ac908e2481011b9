//! Reading the header blocks that one side of a SPDY/3 connection sends, which form one zlib stream.

use bytes::{Buf, BufMut};
use flate2::{Decompress, FlushDecompress};

use super::spdy::SpdyError;

/// kubectl's take under 100 bytes.
const MAX_BLOCK: usize = 16 << 10;
const UNREADABLE: SpdyError = SpdyError("a header block is damaged, or longer than 16 KiB");
const ZLIB_HEADER: usize = 2;
const NEEDS_DICTIONARY: u8 = 0x20;
const DICTIONARY_ID: usize = 4;

/// The dictionary that the protocol fixes: these words, each behind its length, and then the text below.
const WORDS: &str = "options|head|post|put|delete|trace|accept|accept-charset|accept-encoding|accept-language|\
    accept-ranges|age|allow|authorization|cache-control|connection|content-base|content-encoding|content-language|\
    content-length|content-location|content-md5|content-range|content-type|date|etag|expect|expires|from|host|if-match|\
    if-modified-since|if-none-match|if-range|if-unmodified-since|last-modified|location|max-forwards|pragma|\
    proxy-authenticate|proxy-authorization|range|referer|retry-after|server|te|trailer|transfer-encoding|upgrade|\
    user-agent|vary|via|warning|www-authenticate|method|get|status|200 OK|version|HTTP/1.1|url|public|set-cookie|\
    keep-alive|origin";
const TEXT: &str = "100101201202205206300302303304305306307402405406407408409410411412413414415416417502504505\
    203 Non-Authoritative Information204 No Content301 Moved Permanently400 Bad Request401 Unauthorized403 Forbidden\
    404 Not Found500 Internal Server Error501 Not Implemented503 Service UnavailableJan Feb Mar Apr May Jun Jul Aug \
    Sept Oct Nov Dec 00:00:00 Mon, Tue, Wed, Thu, Fri, Sat, Sun, GMTchunked,text/html,image/png,image/jpg,image/gif,\
    application/xml,application/xhtml+xml,text/plain,text/javascript,publicprivatemax-age=gzip,deflate,sdch\
    charset=utf-8charset=iso-8859-1,utf-,*,enq=0.";

fn dictionary() -> Vec<u8> {
    let mut bytes = Vec::new();
    for word in WORDS.split('|') {
        bytes.put_uint(word.len() as u64, 4);
        bytes.put_slice(word.as_bytes());
    }
    bytes.put_slice(TEXT.as_bytes());
    bytes
}

/// Reads one direction's header blocks, each in its turn.
#[derive(Default)]
pub(crate) struct HeaderReader(Option<Decompress>);

impl HeaderReader {
    /// Returns the values of the header `wanted` in the next block.
    pub(crate) fn values(&mut self, mut block: &[u8], wanted: &str) -> Result<Vec<String>, SpdyError> {
        let inflater = match &mut self.0 {
            Some(inflater) => inflater,
            None => {
                let has_id = block.get(1).is_some_and(|flags| flags & NEEDS_DICTIONARY != 0);
                block = block.get(ZLIB_HEADER + if has_id { DICTIONARY_ID } else { 0 }..).ok_or(UNREADABLE)?;
                self.0.insert(primed()?)
            }
        };
        let plain = inflate(inflater, block)?;
        let mut rest = plain.as_slice();
        let mut values = Vec::new();
        for _ in 0..rest.try_get_u32().map_err(|_| UNREADABLE)? {
            let (name, value) = field(&mut rest).zip(field(&mut rest)).ok_or(UNREADABLE)?;
            if name.eq_ignore_ascii_case(wanted.as_bytes()) {
                values.extend(String::from_utf8_lossy(value).split('\0').map(String::from));
            }
        }
        // The other side would read what is left as the start of the next block.
        if rest.is_empty() { Ok(values) } else { Err(UNREADABLE) }
    }
}

/// The inflater takes no dictionary, but an uncompressed block in front of the stream has the same effect.
fn primed() -> Result<Decompress, SpdyError> {
    let dictionary = dictionary();
    let mut block = vec![0];
    block.put_uint_le(dictionary.len() as u64, 2);
    block.put_uint_le(!dictionary.len() as u64, 2);
    block.put_slice(&dictionary);
    let mut inflater = Decompress::new(false);
    inflate(&mut inflater, &block).map(|_| inflater)
}

fn inflate(inflater: &mut Decompress, block: &[u8]) -> Result<Vec<u8>, SpdyError> {
    let mut plain = Vec::with_capacity(MAX_BLOCK);
    let before = inflater.total_in();
    inflater.decompress_vec(block, &mut plain, FlushDecompress::Sync).map_err(|_| UNREADABLE)?;
    let is_whole = inflater.total_in() - before == block.len() as u64 && plain.len() < MAX_BLOCK;
    if is_whole { Ok(plain) } else { Err(UNREADABLE) }
}

fn field<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = rest.try_get_u32().ok()?;
    rest.split_off(..usize::try_from(length).ok()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two blocks from zlib with the protocol's dictionary. Both ports are found in it.
    const BLOCKS: [&[u8]; 2] = [
        b"\x78\xf9\xe3\xc6\xa7\xc2\x02\xe5\x0e\x70\x3a\x2b\x29\x4a\x4d\xcc\x85\x16\x25\xac\xa9\xa0\x80\x86\
        \x14\xcb\x45\xa0\x24\xcc\x0a\x4e\x52\x00\x00\x00\x00\xff\xff",
        b"\x22\x52\x2d\x38\x5d\x01\x00\x00\x00\xff\xff",
    ];

    #[test]
    fn blocks_that_refer_to_the_dictionary_and_to_each_other_are_read() {
        let mut reader = HeaderReader::default();
        assert_eq!(BLOCKS.map(|block| reader.values(block, "port").unwrap()), [["30030"], ["41041"]]);
    }

    proptest::proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn a_block_that_is_cut_short_is_refused_and_a_damaged_one_does_not_panic(cut in 0..20usize, byte: u8) {
            assert_eq!(HeaderReader::default().values(&BLOCKS[0][..cut], "port"), Err(UNREADABLE));
            let mut damaged = BLOCKS[0].to_vec();
            damaged[cut] = byte;
            HeaderReader::default().values(&damaged, "port").ok();
        }
    }
}
