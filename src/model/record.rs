//! A finished job, ready to be exported.

use compact_str::CompactString;
use serde::Serialize;

use super::{Nanos, SpanContext, SpanId, TraceId, Window, attr};

#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    pub context: SpanContext,
    pub span: Span,
    /// Add this to a monotonic time to get nanoseconds since 1970.
    pub unix_offset: i64,
    /// An incident, or a job that one concerns: it is exported whatever the sampler says.
    pub is_vital: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Span {
    pub name: String,
    pub window: Window,
    pub failed: bool,
    pub attributes: Attributes,
    pub links: Vec<Link>,
    pub marks: Vec<Mark>,
    pub children: Vec<Span>,
}

impl Span {
    pub fn new(name: impl Into<String>, window: Window) -> Self {
        Self {
            name: name.into(),
            window,
            failed: false,
            attributes: Attributes::default(),
            links: Vec::new(),
            marks: Vec::new(),
            children: Vec::new(),
        }
    }

    pub fn with(mut self, key: &'static str, value: impl Into<Value>) -> Self {
        self.attributes.set(key, value);
        self
    }
}

/// A pointer to another job's span.
#[derive(Clone, Debug, PartialEq)]
pub struct Link {
    pub trace: TraceId,
    pub span: SpanId,
    pub attributes: Attributes,
}

impl Link {
    pub fn new(trace: TraceId, span: SpanId, kind: &str, name: &str) -> Self {
        let mut attributes = Attributes::default();
        attributes.set(attr::LINK_KIND, kind);
        attributes.set(attr::LINK_NAME, name);
        Self { trace, span, attributes }
    }
}

/// A span event.
#[derive(Clone, Debug, PartialEq)]
pub struct Mark {
    pub name: &'static str,
    pub at: Nanos,
    pub attributes: Attributes,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Attributes(pub Vec<(&'static str, Value)>);

impl Attributes {
    /// Each key is to be set once.
    pub fn set(&mut self, key: &'static str, value: impl Into<Value>) {
        debug_assert!(self.get(key).is_none(), "{key} is set twice");
        self.0.push((key, value.into()));
    }

    /// An unknown figure stays absent.
    pub fn set_known(&mut self, key: &'static str, value: Option<impl Into<Value>>) {
        if let Some(value) = value {
            self.set(key, value);
        }
    }

    pub fn get(&self, key: &str) -> Option<&Value> {
        self.0.iter().find(|(name, _)| *name == key).map(|(_, value)| value)
    }

    pub fn number(&self, key: &str) -> Option<f64> {
        match self.get(key)? {
            Value::Int(number) => Some(*number as f64),
            Value::Float(number) => Some(*number),
            _ => None,
        }
    }

    pub fn wait_ms(&self) -> Option<f64> {
        wait_ms(|key| self.number(key))
    }

    pub fn text(&self, key: &str) -> Option<&str> {
        match self.get(key)? {
            Value::Text(text) => Some(text),
            _ => None,
        }
    }
}

/// Time behind other jobs on the GPU: for a kernel and for a copy, as `gpu.wait.caused_ms` counts both.
pub(super) fn wait_ms(number: impl Fn(&str) -> Option<f64>) -> Option<f64> {
    [attr::WAIT_MS, attr::COPY_WAIT_MS]
        .into_iter()
        .filter_map(number)
        .reduce(|kernels, copies| kernels + copies)
}

impl Serialize for Attributes {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(key, value)| (key, value)))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub enum Value {
    Bool(bool),
    Int(i64),
    Float(f64),
    /// Most are short enough to need no allocation.
    Text(#[serde(serialize_with = "as_text")] CompactString),
    List(Vec<String>),
}

fn as_text<S: serde::Serializer>(text: &str, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(text)
}

macro_rules! value_from {
    ($($source:ty => $convert:expr,)*) => {$(
        impl From<$source> for Value {
            fn from(value: $source) -> Self {
                $convert(value)
            }
        }
    )*};
}

value_from! {
    bool => Value::Bool,
    f64 => Value::Float,
    String => |text: String| Value::Text(text.into()),
    Vec<String> => Value::List,
    &str => |text: &str| Value::Text(text.into()),
    u16 => |number| Value::Int(i64::from(number)),
    u32 => |number| Value::Int(i64::from(number)),
    u64 => |number| Value::Int(i64::try_from(number).unwrap_or(i64::MAX)),
    usize => |number| Value::Int(i64::try_from(number).unwrap_or(i64::MAX)),
}
