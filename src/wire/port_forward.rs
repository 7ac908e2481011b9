//! The client's side of Kubernetes' port-forward over SPDY, for one TCP connection.

use bytes::BytesMut;

use super::spdy::{Decoder, FIN, Frame, Opener, PIECE, RST_STREAM, SYN_REPLY, SpdyError, stream_of};

const ERROR_STREAM: u32 = 1;
const DATA_STREAM: u32 = 3;
const MAX_ERROR: usize = 1024;

/// The state of one forwarded connection.
#[derive(Default)]
pub struct PortForward {
    decoder: Decoder,
    accepted: [bool; 2],
    error: Vec<u8>,
    has_data_ended: bool,
    /// containerd gives its error only after it has ended the data.
    has_error_ended: bool,
    /// What the pod has sent.
    pub output: BytesMut,
}

impl PortForward {
    /// Starts a connection to `port`, and adds its opening frames to `frames`.
    pub fn open(port: u16, frames: &mut BytesMut) -> Self {
        let port = port.to_string();
        let mut opener = Opener::default();
        for (stream, kind) in [(ERROR_STREAM, "error"), (DATA_STREAM, "data")] {
            let headers = [("streamtype", kind), ("port", &port), ("requestid", "0")];
            opener.open(stream, &headers).encode(frames);
        }
        Self::default()
    }

    /// Says whether the runtime has accepted the connection. The runtime drops data until then.
    pub fn is_accepted(&self) -> bool {
        self.accepted == [true; 2]
    }

    /// Adds the frames that carry `data` to `frames`.
    pub fn write(data: &[u8], frames: &mut BytesMut) {
        for piece in data.chunks(PIECE) {
            Frame::Data { stream: DATA_STREAM, flags: 0, body: piece.into() }.encode(frames);
        }
    }

    /// Adds the frames that end the connection to `frames`.
    pub fn close(frames: &mut BytesMut) {
        Frame::Data { stream: DATA_STREAM, flags: FIN, body: BytesMut::new() }.encode(frames);
    }

    /// Takes every whole frame off `input`.
    pub fn decode(&mut self, input: &mut BytesMut) -> Result<(), SpdyError> {
        while let Some(frame) = self.decoder.decode(input)? {
            match frame {
                _ if self.has_ended() => {}
                Frame::Data { stream: DATA_STREAM, flags, body } if !self.has_data_ended => {
                    self.output.extend_from_slice(&body);
                    self.has_data_ended = flags & FIN != 0;
                }
                Frame::Data { stream: ERROR_STREAM, flags, body } => {
                    self.error.extend(body.iter().take(MAX_ERROR - self.error.len()));
                    self.has_error_ended |= flags & FIN != 0;
                }
                Frame::Control { kind: SYN_REPLY, body, .. } => {
                    for (accepted, stream) in self.accepted.iter_mut().zip([ERROR_STREAM, DATA_STREAM]) {
                        *accepted |= stream_of(&body) == Some(stream);
                    }
                }
                Frame::Control { kind: RST_STREAM, .. } => {
                    if self.error.is_empty() {
                        self.error = b"the runtime reset the stream".into();
                    }
                    self.has_data_ended = true;
                    self.has_error_ended = true;
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn has_ended(&self) -> bool {
        self.has_data_ended && self.has_error_ended
    }

    /// Returns how the connection ended, once it has. An error is in the runtime's own words.
    pub fn ending(&self) -> Option<Result<(), String>> {
        self.has_ended().then(|| match self.error.is_empty() {
            true => Ok(()),
            false => Err(String::from_utf8_lossy(&self.error).into()),
        })
    }
}
