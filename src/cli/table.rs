//! Lists in kubectl's manner.

use std::time::Duration;

use comfy_table::{Table, presets};

use crate::telemetry::{printable, rounded};

#[derive(Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum Format {
    #[default]
    Text,
    Wide,
    Json,
}

/// A heading, the least format that shows the column, and its cell.
pub(super) type Column<Row> = (&'static str, Format, fn(&Row) -> Option<String>);

/// Every cell is escaped, since edges and callers write some of them.
pub(super) fn table<Row>(columns: &[Column<Row>], rows: &[Row], format: Format) -> String {
    let shown = || columns.iter().filter(|(_, least, _)| *least == Format::Text || format == Format::Wide);
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(shown().map(|(heading, ..)| heading));
    for row in rows {
        table.add_row(shown().map(|(.., cell)| cell(row).map_or_else(|| "-".into(), |text| printable(&text))));
    }
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 3)));
    table.trim_fmt()
}

/// Returns how long ago an RFC 3339 time was.
pub(super) fn age(time: &str) -> Option<String> {
    Some(rounded(humantime::parse_rfc3339(time).ok()?.elapsed().unwrap_or(Duration::ZERO)))
}

#[expect(clippy::unnecessary_wraps, reason = "it fills a cell")]
pub(super) fn size(bytes: u64) -> Option<String> {
    Some(indicatif::DecimalBytes(bytes).to_string().replace(' ', ""))
}
