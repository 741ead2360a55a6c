//! AWS Signature Version 4. Such a request holds no key, only a signature that was made with it. So
//! the broker finds the placeholder that made the signature, and signs again with its value.

use std::time::SystemTime;

use aws_credential_types::Credentials;
use aws_sigv4::http_request::{
    PercentEncodingMode, SignableBody, SignableRequest, SigningInstructions, SigningSettings, sign,
};
use aws_sigv4::sign::v4;
use hyper::StatusCode;
use hyper::body::Body as _;
use hyper::header::{AUTHORIZATION, HeaderValue};
use hyper::http::request::Parts;
use sha2::{Digest, Sha256};
use tokio::sync::{Semaphore, SemaphorePermit};

use super::body::{self, Body};
use super::refusal::Refusal;

/// The largest body that is read to hash it. S3's requests state their hash, and are not read.
pub(super) const MAX_BODY: usize = 32 << 20;

/// A request that has a signature.
pub(super) struct Signed<'a> {
    payload_hash: String,
    _memory: Option<SemaphorePermit<'a>>,
}

impl<'a> Signed<'a> {
    /// `None` if the request is not signed. `memory` limits the bytes of the bodies held in memory.
    pub(super) async fn read(
        head: &Parts,
        content: &mut Body,
        memory: &'a Semaphore,
    ) -> Result<Option<Self>, Refusal> {
        if Authorization::of(head).is_none() {
            return Ok(None);
        }
        if let Some(stated) = header(head, "x-amz-content-sha256") {
            return Ok(Some(Self { payload_hash: stated.to_owned(), _memory: None }));
        }
        let size = content.size_hint().upper().unwrap_or(u64::MAX).min(MAX_BODY as u64);
        let _memory = memory.acquire_many(size as u32).await.ok();
        let bytes = body::read(std::mem::take(content), MAX_BODY).await?;
        *content = body::full(bytes.clone());
        let hash = tokio::task::spawn_blocking(move || hex::encode(Sha256::digest(bytes))).await;
        Ok(Some(Self { payload_hash: hash.unwrap_or_default(), _memory }))
    }

    pub(super) fn is_by(&self, key: &str, head: &Parts) -> bool {
        let given = Authorization::of(head).map(|it| it.signature);
        self.sign(key, head).is_some_and(|(_, signature)| Some(&*signature) == given)
    }

    pub(super) fn sign_again(&self, key: &str, head: &mut Parts) -> Result<(), Refusal> {
        let refused = |why| Refusal::new(StatusCode::BAD_REQUEST, why);
        if self.payload_hash.starts_with("STREAMING-AWS4") {
            return Err(refused(
                "the broker cannot sign each chunk of an upload; turn off chunked or payload \
                 signing in the program, or remove `hosts` from the secret",
            ));
        }
        let signed = self.sign(key, head).and_then(|(headers, _)| {
            let (_, text) = headers.headers().find(|(name, _)| *name == AUTHORIZATION)?;
            HeaderValue::try_from(text).ok()
        });
        let mut signed = signed.ok_or_else(|| refused("the broker cannot sign this request"))?;
        signed.set_sensitive(true);
        head.headers.insert(AUTHORIZATION, signed);
        Ok(())
    }

    /// Signs what the program signed, at the program's time.
    fn sign(&self, key: &str, head: &Parts) -> Option<(SigningInstructions, String)> {
        let Authorization { key_id, region, service, signed_headers, .. } =
            Authorization::of(head)?;
        let mut headers = vec![("host", head.uri.authority()?.as_str())];
        for name in signed_headers.split(';') {
            for value in head.headers.get_all(name) {
                headers.push((name, str::from_utf8(value.as_bytes()).ok()?));
            }
        }
        let mut settings = SigningSettings::default();
        settings.excluded_headers = None;
        if service.starts_with("s3") {
            settings.percent_encoding_mode = PercentEncodingMode::Single;
            settings.uri_path_normalization_mode = false.into();
        }
        let identity = Credentials::new(key_id, key, None, None, "purser").into();
        let params = v4::SigningParams::builder().identity(&identity).settings(settings);
        let params = params.region(region).name(service).time(time(head)?).build().ok()?;
        let payload = SignableBody::Precomputed(self.payload_hash.clone());
        let (method, uri) = (head.method.as_str(), head.uri.to_string());
        let request = SignableRequest::new(method, uri, headers.into_iter(), payload).ok()?;
        Some(sign(request, &params.into()).ok()?.into_parts())
    }
}

/// `AWS4-HMAC-SHA256 Credential=ID/DAY/REGION/SERVICE/aws4_request, SignedHeaders=…, Signature=…`
struct Authorization<'a> {
    key_id: &'a str,
    region: &'a str,
    service: &'a str,
    signed_headers: &'a str,
    signature: &'a str,
}

impl<'a> Authorization<'a> {
    fn of(head: &'a Parts) -> Option<Self> {
        let fields = header(head, "authorization")?.strip_prefix("AWS4-HMAC-SHA256 ")?;
        let field = |name: &str| fields.split(',').find_map(|it| it.trim().strip_prefix(name));
        let scope: Vec<_> = field("Credential=")?.rsplitn(5, '/').collect();
        let [_, service, region, _, key_id] = scope[..] else { return None };
        let (signed_headers, signature) = (field("SignedHeaders=")?, field("Signature=")?);
        Some(Self { key_id, region, service, signed_headers, signature })
    }
}

fn header<'a>(head: &'a Parts, name: &str) -> Option<&'a str> {
    head.headers.get(name)?.to_str().ok()
}

/// Reads a time such as `20150830T123600Z`.
fn time(head: &Parts) -> Option<SystemTime> {
    let mut time = header(head, "x-amz-date").filter(|it| it.len() == 16)?.to_owned();
    for (at, separator) in [(13, ':'), (11, ':'), (6, '-'), (4, '-')] {
        time.insert(at, separator);
    }
    humantime::parse_rfc3339(&time).ok()
}
