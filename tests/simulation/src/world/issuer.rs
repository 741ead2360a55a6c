//! An OAuth issuer. It makes the next token itself, and revokes a login whose token is used twice.

use purser_wire::payload::secret::Secret;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Token {
    pub login: usize,
    pub generation: usize,
}

impl Token {
    pub fn secret(self) -> Secret {
        Secret::from_text(&format!("{}-{}", self.login, self.generation))
    }

    pub fn of(secret: &Secret) -> Self {
        let (login, generation) = secret.expose_json().trim_matches('"').split_once('-').unwrap();
        Self { login: login.parse().unwrap(), generation: generation.parse().unwrap() }
    }
}

#[derive(Default)]
pub struct Issuer {
    logins: Vec<Login>,
}

#[derive(Default)]
struct Login {
    newest: usize,
    is_revoked: bool,
}

impl Issuer {
    pub fn log_in(&mut self) -> Secret {
        self.logins.push(Login::default());
        Token { login: self.logins.len() - 1, generation: 0 }.secret()
    }

    pub fn is_spent(&self, token: Token) -> bool {
        token.generation < self.logins[token.login].newest
    }

    /// The token is spent from now on, however long the answer takes.
    pub fn refresh(&mut self, token: Token) -> Option<Token> {
        let is_reused = self.is_spent(token);
        let login = &mut self.logins[token.login];
        login.is_revoked |= is_reused;
        login.newest += usize::from(!login.is_revoked);
        (!login.is_revoked).then_some(Token { generation: login.newest, ..token })
    }
}
