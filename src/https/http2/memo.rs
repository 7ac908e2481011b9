//! What it takes to bring a new h2 connection to the state of an idle one.
//!
//! h2 keeps over 30 KiB for a connection, mostly in buffers, and has no way to free them. A scraper keeps a connection
//! to every node, and uses each for a few milliseconds in 15 s. So an idle connection is dropped while its socket
//! stays open. The next one is first given a few frames that stand for all that the caller has sent: its settings, its
//! window, its last stream's id and its header table. h2 still checks every frame, so this only watches.
//!
//! Our own header table needs no replay. An empty one agrees with the caller's, whose older entries go unused.

use crate::wire::http2::{
    ACK, DATA, END_HEADERS, END_STREAM, Frame, HEAD_SIZE, HEADERS, PING, PREFACE, RST_STREAM, SETTINGS, Scanner,
    WINDOW_UPDATE, encode,
};

/// A request with a service account's token fits.
const LONGEST_BLOCK: usize = 4096;
const FIRST_WINDOW: i64 = 65_535;
/// h2 counts resets to end a flood of them, and a new connection counts from zero.
const MAX_RESETS: usize = 20;
/// HPACK for "my table's size is now 0", with which a caller follows our settings.
const TABLE_OFF: u8 = 0x20;
/// HPACK for `GET https /`, which leaves the table alone.
const PLAIN_REQUEST: &[u8] = &[0x82, 0x87, 0x84];
const CANCEL: [u8; 4] = [0, 0, 0, 8];

#[derive(Default)]
pub(super) struct Memo {
    preface_seen: usize,
    inbound: Scanner<LONGEST_BLOCK>,
    outbound: Scanner<0>,
    state: State,
}

#[derive(Default)]
struct State {
    callers_settings: Option<Box<[u8]>>,
    own_settings_size: usize,
    has_acknowledged: bool,
    /// How far our window on the connection is above its first size.
    window_gain: i64,
    last_stream: u32,
    table: Table,
    resets: usize,
    /// It has carried a frame that a replay cannot stand for, so h2 keeps it from now on.
    is_unusual: bool,
}

/// The caller's header table.
#[derive(Default)]
enum Table {
    #[default]
    Unused,
    /// A caller sends its first request before it has seen our settings.
    FilledBy(Box<[u8]>),
    Off,
    /// Go before 1.20 ignores the setting.
    Unknown,
}

/// How to start the next connection.
#[derive(Default)]
pub(super) struct Replay {
    /// h2 reads these first.
    pub frames: Vec<u8>,
    /// The size of what it writes in answer, which the caller has had already.
    pub answer_size: usize,
    /// A request with this id or a lower one is part of the replay.
    pub last_stream: u32,
}

impl Memo {
    pub(super) fn note_inbound(&mut self, bytes: &[u8]) {
        let (preface, frames) = bytes.split_at(bytes.len().min(PREFACE.len() - self.preface_seen));
        self.preface_seen += preface.len();
        self.inbound.scan(frames, |frame| self.state.note_inbound(frame));
    }

    pub(super) fn note_outbound(&mut self, bytes: &[u8]) {
        self.outbound.scan(bytes, |frame| self.state.note_outbound(frame));
    }

    /// Says whether a connection that has no stream could be dropped now, and brought back later.
    pub(super) fn can_replay(&self) -> bool {
        let State { has_acknowledged, window_gain, resets, is_unusual, ref table, .. } = self.state;
        self.inbound.is_between_frames()
            && self.outbound.is_between_frames()
            && has_acknowledged
            && (0..=i64::from(i32::MAX) - FIRST_WINDOW).contains(&window_gain)
            && resets <= MAX_RESETS
            && !is_unusual
            && matches!(table, Table::FilledBy(_) | Table::Off)
    }

    pub(super) fn replay(&self) -> Replay {
        let State { callers_settings, own_settings_size, window_gain, last_stream, table, .. } = &self.state;
        let mut frames = PREFACE.to_vec();
        encode(&mut frames, SETTINGS, 0, 0, callers_settings.as_deref().unwrap_or_default());
        encode(&mut frames, SETTINGS, ACK, 0, &[]);
        if let Ok(gain @ 1..) = u32::try_from(*window_gain) {
            encode(&mut frames, WINDOW_UPDATE, 0, 0, &gain.to_be_bytes());
        }
        let block = if let Table::FilledBy(block) = table { block } else { PLAIN_REQUEST };
        encode(&mut frames, HEADERS, END_STREAM | END_HEADERS, *last_stream, block);
        encode(&mut frames, RST_STREAM, 0, *last_stream, &CANCEL);
        Replay { frames, answer_size: HEAD_SIZE + own_settings_size + HEAD_SIZE, last_stream: *last_stream }
    }
}

impl State {
    fn note_inbound(&mut self, frame: &Frame<'_>) {
        let Frame { kind, flags, stream, length, payload } = *frame;
        let whole = Some(payload).filter(|payload| payload.len() == length);
        match (kind, flags, whole) {
            (SETTINGS, ACK, _) => self.has_acknowledged = true,
            (SETTINGS, 0, Some(settings)) if self.callers_settings.is_none() => {
                self.callers_settings = Some(settings.into());
            }
            (HEADERS, ..) if flags == END_STREAM | END_HEADERS => {
                self.last_stream = self.last_stream.max(stream);
                self.table = match (&self.table, whole) {
                    (Table::Off, _) => Table::Off,
                    _ if payload.first() == Some(&TABLE_OFF) => Table::Off,
                    (Table::Unused, Some(block)) => Table::FilledBy(block.into()),
                    _ => Table::Unknown,
                };
            }
            (WINDOW_UPDATE, _, Some(&[a, b, c, d])) if stream == 0 => {
                self.window_gain = self.window_gain.saturating_add(u32::from_be_bytes([a & 0x7f, b, c, d]).into());
            }
            (RST_STREAM, ..) => self.resets += 1,
            (WINDOW_UPDATE | PING, ..) => {}
            _ => self.is_unusual = true,
        }
    }

    fn note_outbound(&mut self, frame: &Frame<'_>) {
        match (frame.kind, frame.flags) {
            (SETTINGS, 0) => self.own_settings_size = frame.length,
            (DATA, _) => self.window_gain = self.window_gain.saturating_sub_unsigned(frame.length as u64),
            (RST_STREAM, _) => self.resets += 1,
            (HEADERS | SETTINGS | PING, _) => {}
            _ => self.is_unusual = true,
        }
    }
}
