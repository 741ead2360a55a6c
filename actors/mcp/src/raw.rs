//! Reads and changes single members of a JSON object. The others keep their bytes and their order.

use std::borrow::Cow;
use std::fmt;

use bytes::Bytes;
use purser_wire::payload::bounded::PRIVATE_NAME;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};

/// Whether the bytes are exactly one JSON value.
pub fn is_json(bytes: &[u8]) -> bool {
    serde_json::from_slice::<&RawValue>(bytes).is_ok()
}

/// A JSON object, split into members whose values are checked but not parsed. Whatever is done to
/// it, it is written as one valid object.
///
/// Where a name occurs twice the last one counts, and changing it removes the others, so that a
/// reader that prefers the first cannot be shown another value.
#[derive(Clone, Debug, Default)]
pub struct Object<'a> {
    members: Vec<Member<'a>>,
}

#[derive(Clone, Debug)]
struct Member<'a> {
    name: Cow<'a, RawValue>,
    value: Cow<'a, RawValue>,
    is_name_escaped: bool,
}

impl<'a> Member<'a> {
    fn new(name: Cow<'a, RawValue>, value: Cow<'a, RawValue>) -> Self {
        Self { is_name_escaped: name.get().bytes().any(|byte| byte == b'\\'), name, value }
    }

    #[inline]
    fn is(&self, name: &str) -> bool {
        let quoted = self.name.get();
        match self.is_name_escaped {
            true => is_escaped_form(quoted, name),
            false => quoted.as_bytes()[1..quoted.len() - 1] == *name.as_bytes(),
        }
    }
}

#[cold]
fn is_escaped_form(quoted: &str, name: &str) -> bool {
    serde_json::from_str::<String>(quoted).is_ok_and(|unescaped| unescaped == name)
}

impl<'a> Object<'a> {
    /// `None` unless the bytes are exactly one JSON object.
    pub fn parse(json: &'a [u8]) -> Option<Self> {
        let mut object = Self::default();
        object.read(json).ok().map(|()| object)
    }

    /// The members before the point where a damaged or cut object stops being JSON.
    pub(crate) fn parse_prefix(json: &'a [u8]) -> Self {
        let mut object = Self::default();
        object.read(json).ok();
        object
    }

    fn read(&mut self, json: &'a [u8]) -> serde_json::Result<()> {
        let mut reader = serde_json::Deserializer::from_slice(json);
        reader.deserialize_map(Collect(&mut self.members))?;
        reader.end()
    }

    /// A member's value as it was written.
    pub fn raw(&self, name: &str) -> Option<&RawValue> {
        self.members.iter().rfind(|member| member.is(name)).map(|member| &*member.value)
    }

    /// Whether several members have this name.
    pub fn repeats(&self, name: &str) -> bool {
        self.members.iter().filter(|member| member.is(name)).count() > 1
    }

    /// A member's value, if it is a `T`. An array splits cheaply into a `Vec<&RawValue>`.
    pub fn get<'s, T: Deserialize<'s>>(&'s self, name: &str) -> Option<T> {
        serde_json::from_str(self.raw(name)?.get()).ok()
    }

    /// A member's value, if it is an object.
    pub fn object(&self, name: &str) -> Option<Object<'_>> {
        Object::parse(self.raw(name)?.get().as_bytes())
    }

    /// Each member's name and value, in order. One whose name is not Unicode is left out.
    pub fn members(&self) -> impl Iterator<Item = (String, &RawValue)> {
        let members = self.members.iter();
        members.filter_map(|it| Some((serde_json::from_str(it.name.get()).ok()?, &*it.value)))
    }

    /// Replaces a member where it stands, or adds it at the end.
    ///
    /// # Panics
    /// If the value has no JSON form, as a map whose keys are not strings has none.
    pub fn set(&mut self, name: &str, value: &(impl Serialize + ?Sized)) {
        let place = self.members.iter().position(|member| member.is(name));
        let old = place.map(|place| self.members.remove(place).name);
        self.remove(name);
        let name =
            old.filter(|it| it.get().len() == name.len() + 2).unwrap_or_else(|| serialized(name));
        self.members
            .insert(place.unwrap_or(self.members.len()), Member::new(name, serialized(value)));
    }

    /// [`set`](Self::set), for chaining.
    pub fn with(mut self, name: &str, value: &(impl Serialize + ?Sized)) -> Self {
        self.set(name, value);
        self
    }

    /// Removes a member.
    pub fn remove(&mut self, name: &str) {
        self.members.retain(|member| !member.is(name));
    }

    /// Whether it has no members.
    pub fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    /// The object as JSON.
    pub fn to_bytes(&self) -> Bytes {
        let mut json = Vec::with_capacity(self.size());
        self.write(&mut json);
        json.into()
    }

    /// The object as a value for [`set`](Self::set), or for anything else that serializes.
    pub fn to_raw(&self) -> Box<RawValue> {
        serde_json::from_slice(&self.to_bytes()).expect("every member is JSON")
    }

    /// Room enough for [`write`](Self::write).
    pub(crate) fn size(&self) -> usize {
        let size = |member: &Member| member.name.get().len() + member.value.get().len() + 2;
        self.members.iter().map(size).sum::<usize>() + 2
    }

    pub(crate) fn write(&self, json: &mut Vec<u8>) {
        json.push(b'{');
        for (place, Member { name, value, .. }) in self.members.iter().enumerate() {
            if place > 0 {
                json.push(b',');
            }
            json.extend_from_slice(name.get().as_bytes());
            json.push(b':');
            json.extend_from_slice(value.get().as_bytes());
        }
        json.push(b'}');
    }
}

fn serialized(value: &(impl Serialize + ?Sized)) -> Cow<'static, RawValue> {
    Cow::Owned(to_raw_value(value).expect("the value has a JSON form"))
}

/// Members are limited because each takes ten times more memory here than its shortest JSON text.
/// No object that MCP defines comes near this limit, and the objects inside a member's value are
/// not split.
const MAX_MEMBERS: usize = 65_536;

struct Collect<'m, 'a>(&'m mut Vec<Member<'a>>);

impl<'a> Visitor<'a> for Collect<'_, 'a> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut map: A) -> Result<(), A::Error> {
        while let Some((name, value)) = map.next_entry()? {
            if self.0.len() == MAX_MEMBERS {
                return Err(serde::de::Error::custom("too many members"));
            }
            let member = Member::new(Cow::Borrowed(name), Cow::Borrowed(value));
            if member.is(PRIVATE_NAME) {
                return Err(serde::de::Error::custom("a reserved name"));
            }
            self.0.push(member);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn other_members_keep_their_bytes_and_their_order() {
        let json = br#"{"z":1.50e3,"name":"a","\u00e9":[ 123456789012345678901234567890 ]}"#;
        let renamed = Object::parse(json).unwrap().with("name", "b\"").with("new", &true);
        assert_eq!(
            renamed.to_bytes(),
            r#"{"z":1.50e3,"name":"b\"","\u00e9":[ 123456789012345678901234567890 ],"new":true}"#
        );
    }

    #[test]
    fn a_repeated_name_reads_as_its_last_value_and_is_replaced_in_every_spelling() {
        let object = Object::parse(br#"{"name":"first","x":0,"n\u0061me":"last"}"#).unwrap();
        assert_eq!(object.get("name"), Some("last"));
        assert_eq!(object.with("name", "only").to_bytes(), r#"{"name":"only","x":0}"#);
    }

    #[test]
    fn anything_but_one_object_is_refused() {
        let cases: [&[u8]; 7] =
            [b"", b"[]", b"{}{}", br#"{},"id":2"#, br#"{"a":}"#, b"{1:2}", b"{\"a\":\"\xff\"}"];
        for json in cases {
            assert!(Object::parse(json).is_none(), "{}", json.escape_ascii());
        }
    }

    #[test]
    fn deep_nesting_takes_no_stack() {
        let json = format!(r#"{{"a":{}{}}}"#, "[".repeat(200_000), "]".repeat(200_000));
        assert!(Object::parse(json.as_bytes()).unwrap().to_bytes() == json);
    }
}
