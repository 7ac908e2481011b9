//! Two line charts as one SVG.

use serde_json::Value;

const WIDTH: f64 = 340.0;
const HEIGHT: f64 = 200.0;
const TICKS: u8 = 4;

pub(crate) fn fleet(results: &Value) -> String {
    let live = &results["liveStreams"];
    let memory = chart(60, "Gateway memory (MiB) by idle tunnels", &results["memoryCurve"]);
    let title = format!("Echo (ms) by percentile: {} streams, {} tunnels", live["streams"], results["nodes"]);
    let latency = chart(480, &title, &live["echo"]["percentileCurve"]);
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 860 280\" font-family=\"sans-serif\" font-size=\"12\">\n\
         <rect width=\"860\" height=\"280\" fill=\"white\"/>\n{memory}{latency}</svg>\n"
    )
}

fn chart(left: u32, title: &str, curve: &Value) -> String {
    let points: Vec<(f64, f64)> = serde_json::from_value(curve.clone()).unwrap_or_default();
    let x_end = axis_end(points.iter().map(|point| point.0));
    let y_end = axis_end(points.iter().map(|point| point.1));
    let grid = (0..=TICKS).map(|tick| {
        let share = f64::from(tick) / f64::from(TICKS);
        let x = WIDTH * share;
        let y = HEIGHT * (1.0 - share);
        format!(
            "<path d=\"M0 {y}H{WIDTH}\" stroke=\"#ddd\"/><text x=\"-8\" y=\"{y}\" dy=\"4\" text-anchor=\"end\">{}</text>\
             <text x=\"{x}\" y=\"{HEIGHT}\" dy=\"18\" text-anchor=\"middle\">{}</text>\n",
            y_end * share,
            x_end * share
        )
    });
    let line: Vec<_> =
        points.iter().map(|(x, y)| format!("{:.1},{:.1}", WIDTH * x / x_end, HEIGHT * (1.0 - y / y_end))).collect();
    format!(
        "<g transform=\"translate({left} 45)\">\n<text y=\"-18\" font-weight=\"bold\">{title}</text>\n{}\
         <polyline points=\"{}\" fill=\"none\" stroke=\"#1f6feb\" stroke-width=\"2\"/>\n</g>\n",
        grid.collect::<String>(),
        line.join(" ")
    )
}

/// The next round number.
fn axis_end(values: impl Iterator<Item = f64>) -> f64 {
    let largest = values.fold(1.0, f64::max);
    let magnitude = 10f64.powf(largest.log10().floor());
    [1.0, 2.0, 4.0, 8.0]
        .into_iter()
        .map(|step| step * magnitude)
        .find(|end| *end >= largest)
        .unwrap_or(10.0 * magnitude)
}
