//! Recognising `kubectl cp --retries`, which tries again only if its command ends with no error.
//!
//! Its first command is `sh -c "tar cf - FILE | tail -c+0"`, and each later one has the offset that was reached. Over
//! SPDY a header names kubectl's subcommand, but the API server drops that when it translates a WebSocket. So only
//! that exact first command counts, which nobody types, and a later one only straight after a drop of that copy.
//!
//! When its retries are used up, kubectl takes an end between two files for the end of the archive, and exits 0. We
//! cannot see how many it has left. So a later attempt ends with no error only inside a file or a header.

use std::sync::Arc;
use std::time::Duration;

use http::request::Parts;
use parking_lot::Mutex;

use super::tar::TarPosition;
use crate::exchange::{Retrying, flag, query_of};
use crate::net::Recent;
use crate::wire::{NodeName, sha256};

/// kubectl tries again at once.
const RETRIES_WITHIN: Duration = Duration::from_secs(10);

/// The copies whose tunnels have just dropped, each by a digest of its node, container and file.
#[derive(Clone)]
pub(crate) struct Copies(Arc<Recent<[u8; 32], TarPosition>>);

impl Default for Copies {
    fn default() -> Self {
        Self(Arc::new(Recent::new(RETRIES_WITHIN)))
    }
}

impl Copies {
    /// Says whether this authorized exec is an attempt of such a copy, and returns what follows it if so.
    pub(super) fn recognise(&self, node: &NodeName, head: &Parts) -> Option<Arc<dyn Retrying>> {
        let (file, from_byte) = attempt(head)?;
        let key = sha256(format!("{node} {} {file}", head.uri.path()).as_bytes());
        // tail counts from 1.
        let position = match from_byte.checked_sub(1) {
            None => TarPosition::default(),
            Some(offset) => self.0.take(&key).filter(|position| position.offset() == offset)?,
        };
        Some(Arc::new(Attempt { copies: self.clone(), key, is_first: from_byte == 0, position: Mutex::new(position) }))
    }
}

struct Attempt {
    copies: Copies,
    key: [u8; 32],
    /// kubectl always has a retry left after this one.
    is_first: bool,
    position: Mutex<TarPosition>,
}

impl Retrying for Attempt {
    fn saw_stdout(&self, bytes: &[u8]) {
        self.position.lock().advance(bytes);
    }

    fn accepts_drop(&self) -> bool {
        let position = self.position.lock();
        let is_safe = self.is_first || position.is_inside_an_entry();
        if is_safe {
            self.copies.0.note_with(self.key, position.clone());
        }
        is_safe
    }
}

fn attempt(head: &Parts) -> Option<(String, u64)> {
    let query = query_of(head);
    let is_other_command = head.headers.get("kubectl-command").is_some_and(|command| command != "kubectl cp");
    if is_other_command || flag(query, "input") || flag(query, "tty") {
        return None;
    }
    let words: Vec<_> =
        form_urlencoded::parse(query.as_bytes()).filter(|it| it.0 == "command").map(|it| it.1).collect();
    let [shell, option, script] = &words[..] else { return None };
    let (file, offset) = script.strip_prefix("tar cf - ")?.rsplit_once(" | tail -c+")?;
    Some((file.into(), offset.parse().ok()?)).filter(|_| shell == "sh" && option == "-c")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn recognise(copies: &Copies, script: &str, more: &str, subcommand: Option<&str>) -> Option<Arc<dyn Retrying>> {
        let encoded: String = form_urlencoded::byte_serialize(script.as_bytes()).collect();
        let request = http::Request::post(format!("/exec/ns/web/main?command=sh&command=-c&command={encoded}{more}"));
        let request = subcommand.into_iter().fold(request, |request, it| request.header("Kubectl-Command", it));
        copies.recognise(&"a".parse().unwrap(), &request.body(()).unwrap().into_parts().0)
    }

    #[test]
    fn only_kubectls_own_commands_count_and_a_later_one_only_after_a_drop() {
        let copies = Copies::default();
        for (script, more, subcommand, is_copy) in [
            ("tar cf - /f | tail -c+101", "", None, false),
            ("tar cf - /f | tail -c+0", "", Some("kubectl exec"), false),
            ("tar cf - /f | tail -c+0", "&input=1", None, false),
            ("tar cf - /f | tail -c+0; true", "", None, false),
            ("tar cf - /f", "", None, false),
            ("tar cf - /f | tail -c+0", "", None, true),
            ("tar cf - /g | tail -c+101", "", None, false),
            ("tar cf - /f | tail -c+101", "", Some("kubectl cp"), true),
            ("tar cf - /f | tail -c+101", "", None, false),
            ("tar cf - /f | tail -c+0", "", None, true),
            ("tar cf - /f | tail -c+7", "", None, false),
        ] {
            let attempt = recognise(&copies, script, more, subcommand);
            assert_eq!(attempt.is_some(), is_copy, "{script}{more} {subcommand:?}");
            if let Some(first) = attempt.filter(|_| script.ends_with("+0")) {
                first.saw_stdout(&[b'0'; 100]);
                assert!(first.accepts_drop());
            }
        }
    }

    #[test]
    fn a_later_attempt_fails_where_kubectl_would_take_its_end_for_the_archives() {
        let copies = Copies::default();
        // These are the headers of empty files.
        for (from_byte, bytes, is_accepted) in [(0, 512, true), (513, 100, true), (613, 412, false)] {
            let attempt = recognise(&copies, &format!("tar cf - /d | tail -c+{from_byte}"), "", None).unwrap();
            attempt.saw_stdout(&vec![b'0'; bytes]);
            assert_eq!(attempt.accepts_drop(), is_accepted, "{from_byte}");
        }
    }
}
