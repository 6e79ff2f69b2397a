//! Values that people write with a unit.

use std::net::SocketAddr;
use std::time::Duration;

use jiff::SignedDuration;
use serde::Deserialize;
use serde_json::Value;

use super::{Flaw, require};

pub(super) const SECOND: Duration = Duration::from_secs(1);
pub(super) const DAY: Duration = Duration::from_hours(24);

/// A length of time, such as `500ms` or `1h 30m`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(with = "String"))]
#[serde(try_from = "Value")]
pub struct Span(pub Duration);

/// A number of bytes, such as `48MiB`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(extend("type" = ["string", "integer"])))]
#[serde(try_from = "Value")]
pub struct Size(pub usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(with = "String"))]
#[serde(try_from = "Value")]
pub struct Address(pub SocketAddr);

impl Span {
    pub const fn seconds(seconds: u64) -> Self {
        Self(Duration::from_secs(seconds))
    }

    pub(super) fn check(self, key: &str, least: Duration, most: Duration) -> Result<(), Flaw> {
        let why = format!("{:?} is out of range; choose from {least:?} to {most:?}", self.0);
        require((least..=most).contains(&self.0), key, why)
    }
}

impl TryFrom<Value> for Span {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        let parsed = value.as_str().and_then(|text| text.trim().parse::<SignedDuration>().ok());
        let duration = parsed.and_then(|signed| Duration::try_from(signed).ok());
        duration.map(Self).ok_or_else(|| {
            format!("{value} is not a duration; write it with a unit, like 500ms, 3s or 24h")
        })
    }
}

impl TryFrom<Value> for Size {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        let (digits, unit) =
            text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
        let scale = match unit.trim().trim_end_matches('B') {
            "" => Some(1),
            "Ki" => Some(1 << 10),
            "Mi" => Some(1 << 20),
            "Gi" => Some(1 << 30),
            _ => None,
        };
        let bytes = scale.and_then(|scale| digits.parse::<usize>().ok()?.checked_mul(scale));
        let bytes = bytes.filter(|bytes| (1..=1 << 30).contains(bytes));
        bytes.map(Self).ok_or_else(|| {
            format!("{value} is not a size from 1 byte to 1GiB; write it like 512KiB or 48MiB")
        })
    }
}

impl TryFrom<Value> for Address {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        let text = value.as_str().unwrap_or_default().replacen("localhost:", "127.0.0.1:", 1);
        let text = if text.starts_with(':') { format!("0.0.0.0{text}") } else { text };
        let address = text.parse::<SocketAddr>().ok();
        address.map(Self).ok_or_else(|| {
            format!("{value} is not an address; write an IP address and a port, like 0.0.0.0:10643")
        })
    }
}
