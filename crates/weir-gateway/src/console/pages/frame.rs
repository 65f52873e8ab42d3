//! What stays on the page while the screens change.

use axum::response::{Html, IntoResponse, Response};
use http::header::CONTENT_SECURITY_POLICY;
use maud::{DOCTYPE, Markup, PreEscaped, html};

const WAVES: &str = "M2 7h8c3 0 4 2 4 5s1 5 4 5h4M2 12h6M2 17h8";

/// The `nonce` lets the page's own style and script run, and nothing else.
pub(in crate::console) fn frame(nonce: &str) -> Response {
    let policy = format!(
        "default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; connect-src 'self'; img-src data:; \
         base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    );
    let icon = format!(
        "data:image/svg+xml,%3Csvg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 24 24' fill='none' stroke='%230f8a84' \
         stroke-width='2.5' stroke-linecap='round'%3E%3Cpath d='{WAVES}'/%3E%3C/svg%3E"
    );
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { "Weir" }
                link rel="icon" href=(icon);
                style nonce=(nonce) { (PreEscaped(include_str!("console.css"))) }
            }
            body {
                (header())
                div #banner .banner role="alert" hidden {}
                div #message .message role="status" hidden {}
                main #screen tabindex="-1" { p .empty { "Loading…" } }
                noscript { p .empty { "The console needs JavaScript." } }
                (sign_in())
                (dialog())
                script nonce=(nonce) { (PreEscaped(include_str!("console.js"))) }
            }
        }
    };
    ([(CONTENT_SECURITY_POLICY, policy)], Html(page.into_string())).into_response()
}

fn header() -> Markup {
    html! {
        header {
            a .brand href="#/overview" {
                svg viewBox="0 0 24 24" aria-hidden="true" { path d=(WAVES) {} }
                "Weir"
            }
            nav aria-label="Screens" {
                a href="#/overview" { "Overview" }
                a href="#/changes" { "Blocks and overrides" }
            }
            form #search role="search" {
                input name="value" type="search" required autocomplete="off" spellcheck="false" autocapitalize="off"
                    aria-label="Find a key" placeholder="Find an address, an id or an API key";
            }
            span #connection .connection { "Connecting" }
        }
    }
}

fn sign_in() -> Markup {
    html! {
        form #sign-in .card .sign-in hidden {
            h1 { "Enter the console's token" }
            p .quiet {
                "It is " code { "token" } " in the " code { "[console]" } " section of the rules file. If you started "
                code { "weir console" } ", open the whole URL that it printed."
            }
            label { "Token" input name="token" type="password" required autocomplete="off"; }
            p .problem role="alert" {}
            button .primary { "Open the console" }
        }
    }
}

fn dialog() -> Markup {
    html! {
        dialog #dialog aria-labelledby="dialog-title" {
            form {
                h2 #dialog-title {}
                p #dialog-key .key {}
                p #dialog-text .quiet {}
                label #dialog-rate { "Rate" input name="rate" autocomplete="off" spellcheck="false" placeholder="such as 5000/min or 90000/month"; }
                label #dialog-time { "For how long" input name="for" autocomplete="off" spellcheck="false"; }
                p .problem role="alert" {}
                .actions {
                    button #dialog-cancel type="button" { "Cancel" }
                    button #dialog-confirm .primary {}
                }
            }
        }
    }
}
