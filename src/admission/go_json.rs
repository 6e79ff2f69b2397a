//! JSON as Go decodes it into a struct, one level at a time.
//!
//! Go takes repeated keys, lone surrogates, any number and great depth, all of which a derived
//! parser refuses. Refusing them would turn a denial into a failure, and so into a bypass.

use std::borrow::Cow;
use std::fmt;

use serde::Deserializer;
use serde::de::{MapAccess, Visitor};
use serde_json::value::RawValue;

/// Well-formed JSON, not yet taken apart.
#[derive(Clone, Copy)]
pub struct Json<'a>(&'a str);

/// The value does not fit the Go type of its field.
pub struct WrongType;

pub type Members<'a> = Vec<(Cow<'a, str>, Json<'a>)>;

/// Each accessor reads `null` as `None`, as Go does for every type.
impl<'a> Json<'a> {
    pub fn parse(text: &'a str) -> Option<Self> {
        serde_json::from_str::<&RawValue>(text).ok().map(|raw| Self(raw.get()))
    }

    pub fn raw(self) -> &'a str {
        self.0
    }

    /// In order, repeats included.
    pub fn members(self) -> Result<Option<Members<'a>>, WrongType> {
        self.unless_null(|| {
            serde_json::Deserializer::from_str(self.0).deserialize_map(MembersVisitor).ok()
        })
    }

    pub fn items(self) -> Result<Option<Vec<Self>>, WrongType> {
        let items = || serde_json::from_str::<Vec<&RawValue>>(self.0).ok();
        self.unless_null(|| Some(items()?.into_iter().map(|raw| Self(raw.get())).collect()))
    }

    pub fn string(self) -> Result<Option<Cow<'a, str>>, WrongType> {
        self.unless_null(|| {
            let inner = self.0.strip_prefix('"')?.strip_suffix('"')?;
            if !inner.contains('\\') {
                return Some(Cow::Borrowed(inner));
            }
            serde_json::Deserializer::from_str(self.0)
                .deserialize_bytes(LossyVisitor)
                .ok()
                .map(Cow::Owned)
        })
    }

    /// A `bool` or an integer of the given width.
    pub fn scalar<T: std::str::FromStr>(self) -> Result<Option<T>, WrongType> {
        self.unless_null(|| self.0.parse().ok())
    }

    fn unless_null<T>(self, read: impl FnOnce() -> Option<T>) -> Result<Option<T>, WrongType> {
        if self.0 == "null" { Ok(None) } else { read().map(Some).ok_or(WrongType) }
    }
}

struct MembersVisitor;

impl<'a> Visitor<'a> for MembersVisitor {
    type Value = Members<'a>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut members = Vec::new();
        while let Some((key, value)) = map.next_entry::<&RawValue, &RawValue>()? {
            let key = Json(key.get()).string().ok().flatten().unwrap_or_default();
            members.push((key, Json(value.get())));
        }
        Ok(members)
    }
}

struct LossyVisitor;

impl Visitor<'_> for LossyVisitor {
    type Value = String;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a string")
    }

    fn visit_bytes<E>(self, bytes: &[u8]) -> Result<String, E> {
        Ok(String::from_utf8_lossy(bytes).into_owned())
    }
}
