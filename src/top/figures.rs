//! Figures as text. One that is unknown is a dash.

use crate::device::survey::Card;
use crate::model::{printable, size};

pub const UNKNOWN: &str = "-";

pub fn known<T>(figure: Option<T>, show: impl FnOnce(T) -> String) -> String {
    figure.map_or_else(|| UNKNOWN.to_owned(), show)
}

pub fn text(text: &Option<String>) -> String {
    known(text.as_deref(), printable)
}

pub fn percent(figure: Option<u32>) -> String {
    known(figure, |percent| format!("{percent}%"))
}

/// "250/700 W", with a dash for either that is unknown.
fn out_of(part: Option<f64>, whole: Option<f64>, decimals: usize, unit: &str) -> String {
    let number = |figure| known(figure, |figure: f64| format!("{figure:.decimals$}"));
    known(part.or(whole), |_| format!("{}/{} {unit}", number(part), number(whole)))
}

pub fn memory(card: &Card) -> String {
    let gib = |bytes: u64| bytes as f64 / f64::from(1 << 30);
    out_of(card.memory_used_bytes.map(gib), card.memory_total_bytes.map(gib), 1, "GiB")
}

pub fn memory_percent(card: &Card) -> Option<u32> {
    let percent = card.memory_used_bytes?.saturating_mul(100).checked_div(card.memory_total_bytes?)?;
    Some(percent.min(100) as u32)
}

pub fn temperature(card: &Card) -> String {
    known(card.temperature_c, |celsius| format!("{celsius}°C"))
}

pub fn power(card: &Card) -> String {
    out_of(card.power_w, card.power_limit_w, 0, "W")
}

pub fn sm_clock(card: &Card) -> String {
    out_of(card.sm_clock_mhz.map(f64::from), card.sm_clock_max_mhz.map(f64::from), 0, "MHz")
}

pub fn memory_clock(card: &Card) -> String {
    known(card.memory_clock_mhz, |mhz| format!("{mhz} MHz"))
}

pub fn is_throttled(card: &Card) -> bool {
    card.throttle_reasons.as_ref().is_some_and(|reasons| !reasons.is_empty())
}

pub fn throttling(card: &Card) -> String {
    known(
        card.throttle_reasons.as_ref(),
        |reasons| if reasons.is_empty() { "no".into() } else { reasons.join(", ") },
    )
}

pub fn link(card: &Card) -> String {
    let number = |figure| known(figure, |figure: u32| figure.to_string());
    known(card.pcie_generation.or(card.pcie_width), |_| {
        format!("gen {} x{}", number(card.pcie_generation), number(card.pcie_width))
    })
}

pub fn rate(bytes_per_second: Option<u64>) -> String {
    known(bytes_per_second, |bytes| format!("{}/s", size(bytes)))
}
