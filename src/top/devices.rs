//! The devices: a panel each if there is room, or else a row each and the details of one.

use ratatui::prelude::*;

use super::figures::{self, percent, text};
use super::grid::Column::{Figure, Text, Word};
use super::grid::{align, fit, heading, rule};
use super::state::{State, Trend};
use crate::device::survey::Card;
use crate::model::printable;

const BARS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
const TALLEST_GRAPH: usize = 4;
const GRAPH_GAP: usize = 2;
/// Of a row without its two graphs, with a name of usual length.
const ROW_FIGURES_WIDTH: usize = 74;
const NARROWEST_GRAPH: usize = 6;

/// Panels are used if they fit in `wanted` lines. Rows may take up to `most`.
pub fn lines(state: &State, width: usize, wanted: usize, most: usize) -> Vec<Line<'static>> {
    let panels = |graph_height| -> Vec<_> {
        state.cards().iter().flat_map(|card| panel(state, card, width, graph_height)).collect()
    };
    let fitting = (1..=TALLEST_GRAPH).rev().map(panels).find(|lines| lines.len() <= wanted);
    fitting.unwrap_or_else(|| rows(state, width, most))
}

fn panel(state: &State, card: &Card, width: usize, graph_height: usize) -> Vec<Line<'static>> {
    let mut lines = vec![title(card, width)];
    if card.error.is_none() {
        let (trends, half) = (&state.trends[&card.index], width.saturating_sub(GRAPH_GAP) / 2);
        let utilization = fit(labelled("Utilization", percent(card.utilization_percent).bold()), half);
        let memory = fit(labelled("Memory", figures::memory(card).bold()), half);
        let padding = Span::raw(" ".repeat((half + GRAPH_GAP).saturating_sub(utilization.width())));
        lines.push(utilization.into_iter().chain([padding]).chain(memory).collect());
        lines.extend((0..graph_height).rev().map(|level| {
            let slice = |trend| graph(trend, half, level, graph_height);
            slice(&trends.utilization).green()
                + Span::raw(" ".repeat(GRAPH_GAP))
                + slice(&trends.memory).cyan()
        }));
    }
    lines.extend(details(card, width));
    lines
}

fn rows(state: &State, width: usize, height: usize) -> Vec<Line<'static>> {
    let cards = state.cards();
    let selected = &cards[state.selected];
    let mut below = vec![title(selected, width)];
    below.extend(details(selected, width));
    // The heading and a few devices come before the details.
    if height < 1 + cards.len().min(3) + below.len() {
        below.clear();
    }
    let shown = height.saturating_sub(1 + below.len()).max(1);
    let graph_width = (width.saturating_sub(ROW_FIGURES_WIDTH) / 2).max(NARROWEST_GRAPH);
    let graph_width = if width < ROW_FIGURES_WIDTH { 0 } else { graph_width };
    let mut rows = vec![heading(["GPU", "NAME", "UTIL", "", "MEMORY", "", "TEMP", "POWER", ""])];
    let places = cards.iter().enumerate().skip((state.selected + 1).saturating_sub(shown)).take(shown);
    rows.extend(places.map(|(place, card)| {
        let trends = &state.trends[&card.index];
        let name = card.name.as_deref().map(|name| name.trim_start_matches("NVIDIA ").to_owned());
        [
            if place == state.selected {
                format!("> {}", card.index).bold()
            } else {
                card.index.to_string().into()
            },
            if card.error.is_some() { "unreadable".red() } else { text(&name).into() },
            percent(card.utilization_percent).into(),
            graph(&trends.utilization, graph_width, 0, 1).green(),
            figures::memory(card).into(),
            graph(&trends.memory, graph_width, 0, 1).cyan(),
            figures::temperature(card).into(),
            figures::power(card).into(),
            if figures::is_throttled(card) { "!".yellow().bold() } else { "".into() },
        ]
    }));
    let mut lines = align([Figure, Text, Figure, Word, Figure, Word, Figure, Figure, Word], rows, width);
    lines.extend(below);
    lines
}

fn title(card: &Card, width: usize) -> Line<'static> {
    rule(format!("GPU {}", card.index), text(&card.name), width)
}

fn labelled(label: &'static str, figure: Span<'static>) -> Line<'static> {
    label.dim() + Span::raw(" ") + figure
}

/// On as many lines as they need.
fn details(card: &Card, width: usize) -> Vec<Line<'static>> {
    if let Some(reason) = &card.error {
        return vec![fit(format!("It cannot be read: {}", printable(reason)).red().into(), width)];
    }
    let alarm = if figures::is_throttled(card) { Style::new().yellow().bold() } else { Style::new() };
    let all = [
        labelled("Temp", figures::temperature(card).into()),
        labelled("Power", figures::power(card).into()),
        labelled("Fan", percent(card.fan_percent).into()),
        labelled("SM", figures::sm_clock(card).into()),
        labelled("Mem", figures::memory_clock(card).into()),
        labelled("PCIe", figures::link(card).into()),
        labelled("Rx", figures::rate(card.pcie_rx_bytes_per_s).into()),
        labelled("Tx", figures::rate(card.pcie_tx_bytes_per_s).into()),
        labelled("Throttled", Span::styled(figures::throttling(card), alarm)),
    ];
    // The break comes at a fixed place, so that the layout stays still as figures change.
    let (health, traffic) = all.split_at(5);
    let mut lines: Vec<Line> = Vec::new();
    for group in [health, traffic] {
        for (place, detail) in group.iter().cloned().enumerate() {
            match lines.last_mut().filter(|line| place > 0 && line.width() + 2 + detail.width() <= width) {
                Some(line) => line.extend([Span::raw("  ")].into_iter().chain(detail)),
                None => lines.push(fit(detail, width)),
            }
        }
    }
    lines
}

/// One line of a graph that is `height` lines tall, counted from the bottom, with the newest reading
/// on the right. Zero is the lowest bar, so that only an unknown reading is blank.
fn graph(trend: &Trend, width: usize, level: usize, height: usize) -> Span<'static> {
    let steps = BARS.len() - 1;
    let bar = |age| {
        let percent = trend.get(age).copied().flatten();
        let filled = percent.map_or(0, |percent| (percent as usize * steps * height).div_ceil(100).max(1));
        BARS[filled.saturating_sub(level * steps).min(steps)]
    };
    Span::raw((0..width).rev().map(bar).collect::<String>())
}
