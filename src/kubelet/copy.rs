//! Recognising `kubectl cp --retries`, which tries again only if its command ends with no error.
//!
//! Its first command is `sh -c "tar cf - FILE | tail -c+0"`, and each later one has the offset that was reached. Over
//! SPDY a header names kubectl's subcommand, but the API server drops that when it translates a WebSocket. So only
//! that exact first command counts, which nobody types, and a later one only straight after a drop of that copy.

use std::sync::Arc;
use std::time::Duration;

use http::request::Parts;

use crate::exchange::{OnDrop, flag, query_of};
use crate::net::Recent;
use crate::wire::{NodeName, sha256};

/// kubectl tries again at once.
const RETRIES_WITHIN: Duration = Duration::from_secs(10);

/// The copies whose tunnels have just dropped, each as a digest of its node, container and file.
pub(crate) struct Copies(Arc<Recent<[u8; 32]>>);

impl Default for Copies {
    fn default() -> Self {
        Self(Arc::new(Recent::new(RETRIES_WITHIN)))
    }
}

impl Copies {
    /// Returns what notes a drop, if this authorized exec is an attempt of such a copy.
    pub(super) fn recognise(&self, node: &NodeName, head: &Parts) -> Option<OnDrop> {
        let (archive, offset) = attempt(head)?;
        let key = sha256(format!("{node} {} {archive}", head.uri.path()).as_bytes());
        let dropped = self.0.clone();
        (offset == 0 || dropped.take(&key)).then(|| Arc::new(move || dropped.note(key)) as OnDrop)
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

    #[test]
    fn only_kubectls_own_commands_count_and_a_later_one_only_after_a_drop() {
        let copies = Copies::default();
        for (script, more, subcommand, is_copy) in [
            ("tar cf - /f | tail -c+4097", "", None, false),
            ("tar cf - /f | tail -c+0", "", Some("kubectl exec"), false),
            ("tar cf - /f | tail -c+0", "&input=1", None, false),
            ("tar cf - /f | tail -c+0; true", "", None, false),
            ("tar cf - /f", "", None, false),
            ("tar cf - /f | tail -c+0", "", None, true),
            ("tar cf - /g | tail -c+4097", "", None, false),
            ("tar cf - /f | tail -c+4097", "", Some("kubectl cp"), true),
            ("tar cf - /f | tail -c+4097", "", None, false),
        ] {
            let encoded: String = form_urlencoded::byte_serialize(script.as_bytes()).collect();
            let request =
                http::Request::post(format!("/exec/ns/web/main?command=sh&command=-c&command={encoded}{more}"));
            let request = subcommand.into_iter().fold(request, |request, it| request.header("Kubectl-Command", it));
            let (head, ()) = request.body(()).unwrap().into_parts();
            let on_drop = copies.recognise(&"a".parse().unwrap(), &head);
            assert_eq!(on_drop.is_some(), is_copy, "{script}{more} {subcommand:?}");
            // Only the first attempt is dropped.
            on_drop.filter(|_| script.ends_with("+0")).inspect(|note| note());
        }
    }
}
