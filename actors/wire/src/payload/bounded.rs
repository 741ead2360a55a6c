//! Parses untrusted JSON into a [`Value`], with limits on its depth and size.
//!
//! Do not use `Value`'s own `Deserialize` for untrusted JSON. A `Value` can take a hundred times
//! the memory of its text. That impl also parses the string under [`PRIVATE_NAME`] as JSON with a
//! fresh depth count, so it can overflow the stack.

use std::cell::Cell;
use std::fmt;

use serde::de::{DeserializeSeed, Error, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};

/// `serde_json` treats an object whose first member has this name as its own internal marker, and
/// cannot make a `RawValue` of it. Sorting or removing members can make any member the first, so
/// the name is refused in every position.
pub const PRIVATE_NAME: &str = "$serde_json::private::RawValue";

/// Half of `serde_json`'s depth limit, so that a value can still be parsed inside an envelope.
const MAX_DEPTH: usize = 64;
const MAX_VALUES: usize = 10_000;

/// A value within the limits.
#[derive(Deserialize)]
#[serde(transparent)]
pub struct Bounded(#[serde(deserialize_with = "deserialize")] pub Value);

/// For `deserialize_with`.
pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Value, D::Error> {
    Allowance { levels: MAX_DEPTH, values: &Cell::new(MAX_VALUES) }.deserialize(from)
}

#[derive(Clone, Copy)]
struct Allowance<'a> {
    levels: usize,
    values: &'a Cell<usize>,
}

impl Allowance<'_> {
    fn inside<E: Error>(self) -> Result<Self, E> {
        let too_deep =
            || E::custom(format_args!("the JSON nests deeper than the limit of {MAX_DEPTH}"));
        Ok(Self { levels: self.levels.checked_sub(1).ok_or_else(too_deep)?, ..self })
    }
}

impl<'de> DeserializeSeed<'de> for Allowance<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<Value, D::Error> {
        let too_many = || {
            Error::custom(format_args!("the JSON has more than the limit of {MAX_VALUES} values"))
        };
        self.values.set(self.values.get().checked_sub(1).ok_or_else(too_many)?);
        from.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Allowance<'_> {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, flag: bool) -> Result<Value, E> {
        Ok(flag.into())
    }

    fn visit_i64<E>(self, number: i64) -> Result<Value, E> {
        Ok(number.into())
    }

    fn visit_u64<E>(self, number: u64) -> Result<Value, E> {
        Ok(number.into())
    }

    fn visit_f64<E>(self, number: f64) -> Result<Value, E> {
        Ok(number.into())
    }

    fn visit_str<E>(self, text: &str) -> Result<Value, E> {
        Ok(text.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        let inside = self.inside::<A::Error>()?;
        std::iter::from_fn(|| items.next_element_seed(inside).transpose()).collect()
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<Value, A::Error> {
        let (inside, mut object) = (self.inside::<A::Error>()?, Map::new());
        while let Some(name) = members.next_key::<String>()? {
            if name == PRIVATE_NAME {
                return Err(Error::custom(format_args!("the name {PRIVATE_NAME} is reserved")));
            }
            object.insert(name, members.next_value_seed(inside)?);
        }
        Ok(object.into())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn read(text: &str) -> Result<Value, String> {
        serde_json::from_str(text).map(|Bounded(value)| value).map_err(|error| error.to_string())
    }

    #[test]
    fn every_value_reads_as_it_was_written() {
        let value = json!({"a": [null, true, -1, 2, 0.5], "b": {"c": "d"}});
        assert_eq!(read(&value.to_string()), Ok(value));
    }

    #[test]
    fn shallow_text_cannot_pass_for_ten_thousand_levels() {
        let nested = (0..200).fold("0".to_owned(), |inner, _| {
            let quoted = inner.replace('\\', r"\u005c").replace('"', r"\u0022");
            "[".repeat(50) + &format!(r#"{{"{PRIVATE_NAME}":"{quoted}"}}"#) + &"]".repeat(50)
        });
        assert!(read(&nested).unwrap_err().contains("is reserved"));
    }

    #[test]
    fn a_value_at_a_limit_passes_and_one_past_it_is_refused() {
        let nested = |depth| read(&("[".repeat(depth) + &"]".repeat(depth)));
        assert!(nested(MAX_DEPTH).is_ok());
        assert!(nested(MAX_DEPTH + 1).unwrap_err().contains("limit of 64"));
        let list = |items| read(&json!(vec![0; items]).to_string());
        assert!(list(MAX_VALUES - 1).is_ok());
        assert!(list(MAX_VALUES).unwrap_err().contains("limit of 10000"));
    }
}
