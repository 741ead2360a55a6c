//! SRV and TXT lookups. The C library has no portable call for them, so they go straight to the
//! host's name servers.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use purser_net::LocateError;
use purser_wire::payload::egress::{RecordKind, RecordLookup, is_name};
use purser_wire::payload::secret::MASK;
use simple_dns::rdata::{RData, SRV};
use simple_dns::{CLASS, Name, Packet, PacketFlag, Question, RCODE, TYPE, header_buffer};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};
use tokio::time::timeout;
use uuid::Uuid;

use super::Egress;

const PORT: u16 = 53;
const MAX_RECORDS: usize = 64;

/// How long each name server has to answer. The program's own resolver asks again after a failure.
const TIMEOUT: Duration = Duration::from_secs(2);

impl Egress {
    /// The response to the proxy, or `None` for a refusal.
    pub(super) async fn records(&self, request: RecordLookup) -> Option<Vec<u8>> {
        let RecordLookup { mut lookup, kind } = request;
        lookup.name.make_ascii_lowercase();
        let (name, label) = (Some(&*lookup.name).filter(|name| is_name(name))?, &lookup.label());
        if !self.policy.may_resolve(host_of(name, kind)) {
            self.refuse(host_of(label, kind), "");
            return None;
        }
        let _permit = self.lookups.acquire().await;
        let host = host_of(label, kind);
        let (name, mut reply) = (Name::new_unchecked(name), Packet::new_reply(0));
        let kind = if kind == RecordKind::Srv { TYPE::SRV } else { TYPE::TXT };
        let response = ask(&name, kind).await;
        let response = response.inspect_err(|error| self.log_warning(format!("{label}: {error}")));
        let Some(found) = response.as_ref().ok().and_then(|it| Packet::parse(it).ok()) else {
            *reply.rcode_mut() = RCODE::ServerFailure;
            return reply.build_bytes_vec().ok();
        };
        *reply.rcode_mut() = found.rcode();
        let records = found.answers.into_iter().filter(|it| it.rdata.type_code() == kind);
        for mut record in records.take(MAX_RECORDS) {
            if let RData::SRV(server) = &record.rdata
                && !self.may_show(server, lookup.secret.is_some()).await
            {
                continue;
            }
            // Answer under the name that was asked for. After an alias (CNAME), the record has another.
            record.name = name.clone();
            reply.answers.push(record);
        }
        if !reply.answers.is_empty() {
            self.reports.used(host.to_owned());
        }
        reply.build_bytes_vec().ok()
    }

    /// Whether an SRV record may be shown. A server that the container may not reach is left out,
    /// so that the container learns no private host's name.
    async fn may_show(&self, server: &SRV<'_>, is_secret: bool) -> bool {
        let (name, port) = (server.target.to_string().to_ascii_lowercase(), server.port);
        if !is_name(&name) {
            return false;
        }
        let located = self.policy.locate(&name, Some(port)).await;
        let is_refused = matches!(located, Err(LocateError::NotListed | LocateError::NotPublic(_)));
        if is_refused {
            // Mask the server's name if the lookup held a secret: it usually repeats most of that name.
            let label = if is_secret { MASK } else { &name };
            self.refuse(&format!("{label}:{port}"), ", which an SRV record names");
        }
        !is_refused
    }
}

/// The `HOST` in `_SERVICE._tcp.HOST`, since that is what a `network` list names.
fn host_of(name: &str, kind: RecordKind) -> &str {
    let is_service = |it: &str| it.len() <= 16 && it.starts_with('_') && !it.contains('.');
    match name.split_once("._tcp.") {
        Some((service, host)) if kind == RecordKind::Srv && is_service(service) => host,
        _ => name,
    }
}

/// The response of the first name server that has an answer.
async fn ask(name: &Name<'_>, kind: TYPE) -> io::Result<Vec<u8>> {
    let mut query = Packet::new_query(Uuid::new_v4().as_u128() as u16);
    query.set_flags(PacketFlag::RECURSION_DESIRED);
    query.questions.push(Question::new(name.clone(), kind.into(), CLASS::IN.into(), false));
    let query = query.build_bytes_vec().map_err(io::Error::other)?;

    let settings = tokio::fs::read_to_string("/etc/resolv.conf").await?;
    let servers = settings.lines().filter_map(|line| {
        line.strip_prefix("nameserver")?.split_whitespace().next()?.parse().ok()
    });
    for server in servers {
        if let Ok(Ok(response)) = timeout(TIMEOUT, exchange(server, &query)).await
            && let Ok(RCODE::NoError | RCODE::NameError) = header_buffer::rcode(&response)
        {
            return Ok(response);
        }
    }
    Err(io::Error::other("no name server of /etc/resolv.conf has an answer"))
}

async fn exchange(server: IpAddr, query: &[u8]) -> io::Result<Vec<u8>> {
    let any: IpAddr =
        if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect((server, PORT)).await?;
    socket.send(query).await?;
    let mut response = Vec::with_capacity(u16::MAX.into());
    // A message starts with its id.
    while response.get(..2) != query.get(..2) {
        response.clear();
        socket.recv_buf(&mut response).await?;
    }
    if header_buffer::has_flags(&response, PacketFlag::TRUNCATION).unwrap_or(false) {
        let mut stream = TcpStream::connect((server, PORT)).await?;
        stream.write_all(&[&(query.len() as u16).to_be_bytes(), query].concat()).await?;
        response.resize(stream.read_u16().await?.into(), 0);
        stream.read_exact(&mut response).await?;
    }
    Ok(response)
}
