//! `edgegate streams`

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, bail};
use http::{Request, StatusCode};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde_json::{Value, json};

use super::gateways::Gateways;
use super::table::{Column, Format, age, size, table};
use crate::status::{end_stream_through_service, may};
use crate::telemetry::{printable, rounded, say};
use crate::wire::NodeName;

const TIMEOUT: Duration = Duration::from_secs(30);

/// List the open shells, logs and port-forwards, or end one
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  edgegate streams\n  edgegate streams end 5f0c1e9a7b3d2c48 --reason 'maintenance starts'"
)]
pub(super) struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
    /// Only the streams to nodes that match this label selector
    #[arg(short = 'l', long)]
    selector: Option<String>,
    /// The output format
    #[arg(short, long, value_enum, default_value_t)]
    output: Format,
    #[command(flatten)]
    gateways: Gateways,
}

#[derive(clap::Subcommand)]
enum Command {
    /// End a stream; this needs the role edgegate:operator
    End {
        /// As `edgegate streams` lists it
        id: String,
        /// What the stream's user and the audit log are told
        #[arg(long, value_name = "TEXT")]
        reason: Option<String>,
    },
}

/// Each is its stream's audit record so far.
#[derive(Deserialize)]
struct Page {
    streams: Vec<Value>,
}

pub(super) const COLUMNS: &[Column<Value>] = &[
    ("ID", Format::Text, |stream| text(stream, "id")),
    ("NODE", Format::Text, |stream| text(stream, "node")),
    ("POD", Format::Text, |stream| Some(format!("{}/{}", text(stream, "namespace")?, text(stream, "pod")?))),
    ("KIND", Format::Text, |stream| text(stream, "route")),
    ("CALLER", Format::Text, |stream| text(stream, "user")),
    ("AGE", Format::Text, |stream| age(&text(stream, "startTime")?)),
    ("IDLE", Format::Text, |stream| Some(rounded(Duration::from_millis(stream["idleMs"].as_u64()?)))),
    ("TO EDGE", Format::Text, |stream| size(stream["bytesToEdge"].as_u64()?)),
    ("TO CALLER", Format::Text, |stream| size(stream["bytesToCaller"].as_u64()?)),
    ("CONTAINER", Format::Wide, |stream| text(stream, "container")),
    ("PORTS", Format::Wide, |stream| {
        Some(stream.get("ports").or(stream.get("port"))?.to_string().replace(['[', ']'], ""))
    }),
    ("SOURCE", Format::Wide, |stream| text(stream, "claimedSource").or_else(|| text(stream, "peer"))),
    ("STARTED", Format::Wide, |stream| text(stream, "startTime")),
];

fn text(stream: &Value, key: &str) -> Option<String> {
    stream[key].as_str().map(String::from)
}

/// Returns the open streams, the oldest first and each with its gateway's pod, and the exit code.
pub(super) async fn list(gateways: &Gateways) -> anyhow::Result<(Vec<(Option<String>, Value)>, ExitCode)> {
    let (pages, code) = gateways.ask::<Page>("/streams").await?;
    let with_pod = |(pod, page): (Option<String>, Page)| page.streams.into_iter().map(move |it| (pod.clone(), it));
    let mut streams: Vec<_> = pages.into_iter().flat_map(with_pod).collect();
    streams.sort_by_cached_key(|(_, stream)| text(stream, "startTime"));
    Ok((streams, code))
}

impl Arguments {
    pub(super) async fn run(self) -> anyhow::Result<ExitCode> {
        let ((mut streams, code), selected) =
            tokio::try_join!(list(&self.gateways), self.gateways.selected(self.selector.as_deref()))?;
        streams.retain(|(_, stream)| {
            selected.as_ref().is_none_or(|names| text(stream, "node").is_some_and(|it| names.contains(&it)))
        });
        let (pods, streams): (Vec<_>, Vec<_>) = streams.into_iter().unzip();
        match (&self.command, self.output) {
            (Some(Command::End { id, reason }), _) => {
                let found = pods.iter().zip(&streams).find(|(_, stream)| stream["id"] == *id);
                let (pod, node) = (found.and_then(|(pod, stream)| Some((pod, text(stream, "node")?))))
                    .with_context(|| format!("no open stream has the id {id:?}; `edgegate streams` lists them"))?;
                self.end(pod.as_deref(), &node.parse()?, id, reason.as_deref())
                    .await
                    .context("cannot end the stream")?;
                say(format!("stream {} ended", printable(id)));
                return Ok(ExitCode::SUCCESS);
            }
            (None, Format::Json) => say(serde_json::to_string_pretty(&json!({ "streams": streams }))?),
            (None, _) if streams.is_empty() => eprintln!("No open streams found."),
            (None, format) => say(table(COLUMNS, &streams, format)),
        }
        Ok(code)
    }

    /// Through the API server, which checks the operator's right and records who it was. The operator's credentials
    /// never reach a gateway. The node's proxy needs no route to the pods, so it is used where it may be.
    async fn end(&self, pod: Option<&str>, node: &NodeName, id: &str, reason: Option<&str>) -> anyhow::Result<()> {
        let encoded = |text| utf8_percent_encode(text, NON_ALPHANUMERIC);
        let query = reason.map(|reason| format!("?reason={}", encoded(reason))).unwrap_or_default();
        let path = format!("/streams/{}{query}", encoded(id));
        let cluster = self.gateways.cluster.connect()?;
        if let Some(pod) = pod
            && !may(&cluster, "delete", "nodes/proxy", None, Some(node.as_str())).await
        {
            return end_stream_through_service(&cluster, pod, &path).await;
        }
        let request = Request::delete(format!("/api/v1/nodes/{node}/proxy{path}"));
        let (status, body) =
            tokio::time::timeout(TIMEOUT, cluster.fetch(request)).await.context("the API server does not answer")??;
        if status != StatusCode::OK {
            let words = serde_json::from_str::<kube::core::Status>(&body).map_or(body, |status| status.message);
            bail!("{}", printable(words.trim().trim_start_matches("edgegate: ")));
        }
        Ok(())
    }
}
