//! The chart's accounts for people. Whoever has a role can get their tokens, and chooses how long those last.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde::Deserialize;

use crate::status::{OPERATOR, READER, TOKEN_SECONDS};

#[derive(Deserialize)]
struct Claims {
    iat: i64,
    exp: i64,
}

/// Says whether a token that the API server has accepted as `user` could be kept after its role is taken away.
pub(super) fn outlives_its_role(user: &str, token: &str) -> bool {
    let account = user.strip_prefix("system:serviceaccount:").and_then(|it| it.split_once(':'));
    account.is_some_and(|(_, name)| [READER, OPERATOR].contains(&name))
        && lifetime(token).is_none_or(|seconds| seconds > TOKEN_SECONDS)
}

fn lifetime(token: &str) -> Option<i64> {
    let claims: Claims = serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?).ok()?).ok()?;
    claims.exp.checked_sub(claims.iat)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_accounts_for_people_need_a_short_token() {
        for (account, claims, is_refused) in [
            ("edgegate-reader", r#"{"iat":1000,"exp":1600}"#, false),
            ("edgegate-reader", r#"{"iat":1000,"exp":1601}"#, true),
            ("edgegate-operator", r#"{"iat":1000}"#, true),
            ("prometheus", r#"{"iat":1000,"exp":99999}"#, false),
        ] {
            let token = format!("head.{}.signature", BASE64_URL_SAFE_NO_PAD.encode(claims));
            let user = format!("system:serviceaccount:kubeedge:{account}");
            assert_eq!(outlives_its_role(&user, &token), is_refused, "{account} {claims}");
        }
    }
}
