//! The HTTP request that the gateway describes to an edge.

use std::collections::HashMap;

use anyhow::{Context, ensure};
use serde_json::Value;

/// A request as edged gets it.
pub struct Request {
    pub host: String,
    pub path: String,
    query: Vec<(String, String)>,
    headers: HashMap<String, Vec<String>>,
}

impl Request {
    /// Reads the request from a tunnel message's JSON.
    pub fn deserialize_from(described: &Value, id: u64) -> anyhow::Result<Self> {
        ensure!(described.get("MessID") == Some(&id.into()), "MessID differs from the message's id");
        let url = |key: &str| {
            described.pointer(&format!("/url/{key}")).and_then(Value::as_str).context("the URL is incomplete")
        };
        Ok(Self {
            host: url("Host")?.into(),
            path: url("Path")?.into(),
            query: form_urlencoded::parse(url("RawQuery")?.as_bytes()).into_owned().collect(),
            headers: serde_json::from_value(described.get("header").cloned().unwrap_or_default())?,
        })
    }

    /// Returns a header's value, or nothing. As in Go, the name must be spelled canonically.
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).and_then(|values| values.first()).map_or("", String::as_str)
    }

    /// Returns a query parameter's values.
    pub fn parameters<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        self.query.iter().filter(move |(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    /// Says whether a query parameter is set.
    pub fn flag(&self, name: &str) -> bool {
        self.parameters(name).any(|value| matches!(value, "1" | "true"))
    }
}
