//! Tunnel messages: a uvarint stream id, a uvarint type, and a payload.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use percent_encoding::percent_decode_str;
use serde_json::json;

use super::websocket::{self, Opcode, Side};

pub const CONNECT_PATH: &str = "/v1/kubeedge/connect";
pub const NAME_HEADER: &str = "SessionHostNameOverride";
/// The server name with which edgegate asks who answers at a tunnel port. A gateway hangs up without a word.
pub(crate) const PROBE_NAME: &str = "probe.edgegate.invalid";
/// Two uvarints of 64 bits.
pub const MAX_PREFIX: usize = 20;

/// The types that this gateway uses. The edge panics on a type that it does not know.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// KubeEdge's "exec" type, which is a raw HTTP pipe to edged.
    Open = 1,
    Data = 3,
    Remove = 4,
    /// Ends the whole tunnel.
    Close = 5,
}

/// One message on a tunnel.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    pub id: u64,
    pub kind: Kind,
    pub payload: Bytes,
}

/// Why a tunnel message cannot be read.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum MessageError {
    #[error("a message has a truncated or overlong id or type")]
    BadPrefix,
    #[error("a message has the unexpected type {0}")]
    UnexpectedKind(u64),
}

impl Message {
    /// Reads a message from a WebSocket message's payload.
    pub fn decode(mut bytes: Bytes) -> Result<Self, MessageError> {
        let id = take_uvarint(&mut bytes).ok_or(MessageError::BadPrefix)?;
        let kind = match take_uvarint(&mut bytes).ok_or(MessageError::BadPrefix)? {
            1 => Kind::Open,
            3 => Kind::Data,
            4 => Kind::Remove,
            5 => Kind::Close,
            other => return Err(MessageError::UnexpectedKind(other)),
        };
        Ok(Self { id, kind, payload: bytes })
    }

    /// Appends the message as one text frame, which is what both ends of KubeEdge send.
    pub fn encode(&self, out: &mut BytesMut, sender: Side) {
        let mut prefix = Vec::with_capacity(MAX_PREFIX);
        put_uvarint(&mut prefix, self.id);
        put_uvarint(&mut prefix, self.kind as u64);
        websocket::encode(out, Opcode::Text, sender, &[&prefix, &self.payload]);
    }
}

fn take_uvarint(bytes: &mut Bytes) -> Option<u64> {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let byte = bytes.try_get_u8().ok()?;
        value |= u64::from(byte & 0x7f).checked_mul(1 << shift)?;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}

fn put_uvarint(out: &mut impl BufMut, mut value: u64) {
    while value >= 0x80 {
        out.put_u8(value.to_le_bytes()[0] | 0x80);
        value >>= 7;
    }
    out.put_u8(value.to_le_bytes()[0]);
}

/// The request that the edge writes to edged, or to another port of its node. It has no body.
#[derive(Clone, Debug)]
pub struct EdgeRequest {
    pub method: &'static str,
    /// The edge would dial any address, so this must never come from a caller.
    pub address: SocketAddr,
    pub path: EdgePath,
    pub query: String,
    pub headers: BTreeMap<String, Vec<String>>,
}

/// How the edge is to write a request's path.
#[derive(Clone, Debug)]
pub enum EdgePath {
    /// The edge does the percent-encoding.
    Plain(String),
    /// The edge keeps this spelling if it is a valid one.
    Encoded(String),
}

impl EdgeRequest {
    /// Returns the payload of the message that opens the stream `id`. The edge answers under `MessID`, so it must
    /// repeat the message's id.
    pub fn payload(&self, id: u64) -> Bytes {
        let (path, raw_path) = match &self.path {
            EdgePath::Plain(path) => (path.into(), ""),
            EdgePath::Encoded(path) => (percent_decode_str(path).decode_utf8_lossy(), path.as_str()),
        };
        let url = json!({
            "Scheme": "http", "Host": self.address, "Path": path, "RawPath": raw_path, "RawQuery": self.query,
        });
        json!({ "MessID": id, "method": self.method, "header": self.headers, "url": url }).to_string().into()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::wire::websocket::{Decoder, Frame};

    #[test]
    fn the_prefix_is_two_of_gos_uvarints() {
        let decode = |bytes: &'static [u8]| Message::decode(Bytes::from_static(bytes));
        assert_eq!(decode(b"\xac\x02\x03hi"), Ok(Message { id: 300, kind: Kind::Data, payload: "hi".into() }));
        assert_eq!(decode(b"\x01\x07"), Err(MessageError::UnexpectedKind(7)));
        for bad in [&b""[..], b"\x01", b"\x80", b"\xff\xff\xff\xff\xff\xff\xff\xff\xff\x02\x03"] {
            assert_eq!(decode(bad), Err(MessageError::BadPrefix));
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn a_message_comes_back(id: u64, shift in 0..64u32, payload: Vec<u8>) {
            let message = Message { id: id >> shift, kind: Kind::Data, payload: payload.into() };
            let mut wire = BytesMut::new();
            message.encode(&mut wire, Side::Client);
            let Ok(Some(Frame::Data(bytes))) = Decoder::new(Side::Client, 1024).decode(&mut wire) else { panic!("no message") };
            prop_assert_eq!(Message::decode(bytes.freeze()), Ok(message));
        }
    }
}
