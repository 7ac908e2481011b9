//! Turns TLS records into plain bytes and back, without I/O. Each buffer is freed when it is empty.

use std::io;
use std::sync::Arc;

use bytes::{Buf, BytesMut};
use rustls::server::{ServerConnectionData, UnbufferedServerConnection};
use rustls::unbuffered::{
    ConnectionState, EncodeError, EncodeTlsData, EncryptError, InsufficientSizeError, UnbufferedStatus,
};
use rustls::{CommonState, ServerConfig};

/// The same bound as rustls's own buffer has, which is the size of the longest handshake message.
const MAX_UNPROCESSED: usize = 0xffff;

pub(super) struct Records {
    connection: UnbufferedServerConnection,
    /// The start of a record, or of a handshake message that spans several.
    unprocessed: Vec<u8>,
    pub plain: BytesMut,
    pub outgoing: BytesMut,
    pub has_peer_closed: bool,
    /// rustls must not be called again after an error.
    pub failure: Option<rustls::Error>,
}

/// What to encrypt once the records that have arrived are dealt with.
#[derive(Clone, Copy)]
pub(super) enum Outbound<'a> {
    Data(&'a [u8]),
    Close,
}

impl Records {
    pub(super) fn new(config: Arc<ServerConfig>) -> io::Result<Box<Self>> {
        Ok(Box::new(Self {
            connection: UnbufferedServerConnection::new(config).map_err(invalid_data)?,
            unprocessed: Vec::new(),
            plain: BytesMut::new(),
            outgoing: BytesMut::new(),
            has_peer_closed: false,
            failure: None,
        }))
    }

    pub(super) fn session(&self) -> &CommonState {
        &self.connection
    }

    /// Takes bytes from the peer. An error is kept in `failure`, so that the data before it can still be read.
    pub(super) fn receive(&mut self, bytes: &[u8]) {
        self.unprocessed.extend_from_slice(bytes);
        self.process(None).ok();
        if self.unprocessed.len() > MAX_UNPROCESSED {
            self.failure.get_or_insert(rustls::InvalidMessage::HandshakePayloadTooLarge.into());
        }
    }

    pub(super) fn send(&mut self, outbound: Outbound<'_>) -> io::Result<()> {
        self.process(Some(outbound))
    }

    fn process(&mut self, outbound: Option<Outbound<'_>>) -> io::Result<()> {
        if let Some(failure) = &self.failure {
            return Err(invalid_data(failure.clone()));
        }
        let mut consumed = 0;
        let processed = loop {
            let rest = self.unprocessed.split_at_mut(consumed).1;
            let unread = rest.len();
            let UnbufferedStatus { discard, state } = self.connection.process_tls_records(rest);
            consumed += discard;
            match state {
                Ok(ConnectionState::ReadTraffic(mut traffic)) => {
                    // One allocation holds what all these records carry.
                    self.plain.reserve(unread);
                    while let Some(Ok(record)) = traffic.next_record() {
                        consumed += record.discard;
                        self.plain.extend_from_slice(record.payload);
                    }
                }
                Ok(ConnectionState::EncodeTlsData(message)) => encode(message, &mut self.outgoing),
                Ok(ConnectionState::TransmitTlsData(queued)) => queued.done(),
                Ok(ConnectionState::PeerClosed) => self.has_peer_closed = true,
                Ok(ConnectionState::WriteTraffic(mut traffic)) => {
                    break match outbound {
                        Some(Outbound::Data(data)) => encrypt(&mut self.outgoing, |room| traffic.encrypt(data, room)),
                        Some(Outbound::Close) => encrypt(&mut self.outgoing, |room| traffic.queue_close_notify(room)),
                        None => Ok(()),
                    };
                }
                // The handshake needs more from the peer, or both ends have closed.
                Ok(_) if matches!(outbound, Some(Outbound::Data(_))) => break Err(io::ErrorKind::BrokenPipe.into()),
                Ok(_) => break Ok(()),
                Err(error) => {
                    self.failure = Some(error.clone());
                    break Err(invalid_data(error));
                }
            }
        };
        self.unprocessed = self.unprocessed.split_off(consumed);
        if self.failure.is_some() {
            self.queue_alert();
        }
        processed
    }

    /// While rustls has something to send, it hands that over before it looks at its input.
    fn queue_alert(&mut self) {
        while self.connection.wants_write()
            && let Ok(ConnectionState::EncodeTlsData(alert)) = self.connection.process_tls_records(&mut []).state
        {
            encode(alert, &mut self.outgoing);
        }
    }
}

fn encode(mut message: EncodeTlsData<'_, ServerConnectionData>, outgoing: &mut BytesMut) {
    if let Err(EncodeError::InsufficientSize(size)) = message.encode(&mut []) {
        message.encode(grow(outgoing, size)).ok();
    }
}

/// Given no room, rustls says how much it needs.
fn encrypt(outgoing: &mut BytesMut, mut write: impl FnMut(&mut [u8]) -> Result<usize, EncryptError>) -> io::Result<()> {
    let written = match write(&mut []) {
        Err(EncryptError::InsufficientSize(size)) => write(grow(outgoing, size)),
        written => written,
    };
    written.map(drop).map_err(io::Error::other)
}

fn grow(buffer: &mut BytesMut, InsufficientSizeError { required_size }: InsufficientSizeError) -> &mut [u8] {
    let before = buffer.len();
    buffer.resize(before + required_size, 0);
    buffer.split_at_mut(before).1
}

/// Drops the first `size` bytes, and the allocation with the last of them.
pub(super) fn consume(buffer: &mut BytesMut, size: usize) {
    buffer.advance(size);
    if buffer.is_empty() {
        *buffer = BytesMut::new();
    }
}

pub(super) fn invalid_data(error: rustls::Error) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, error)
}

#[cfg(test)]
impl Records {
    pub(super) fn buffer_capacity(&self) -> usize {
        self.unprocessed.capacity() + self.plain.capacity() + self.outgoing.capacity()
    }
}
