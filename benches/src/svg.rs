//! Just enough SVG for the manual's charts.

use std::{fmt::Write, path::Path};

pub const BLUE: &str = "#1f6feb";
pub const ORANGE: &str = "#d1770c";
pub const GREY: &str = "#afb8c1";

#[derive(Default)]
pub struct Svg(String);

impl Svg {
    pub fn bar(&mut self, [x, y, width, height]: [f64; 4], colour: &str) {
        writeln!(
            self.0,
            r#"<rect x="{x:.1}" y="{y:.1}" width="{width:.1}" height="{height:.1}" fill="{colour}"/>"#
        )
        .unwrap();
    }

    /// `style` is further attributes.
    pub fn text(&mut self, x: f64, y: f64, style: &str, text: &str) {
        writeln!(self.0, r#"<text x="{x:.1}" y="{y:.1}" {style}>{text}</text>"#).unwrap();
    }

    pub fn save(self, name: &str, width: f64, height: f64) {
        let document = format!(
            "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{width}\" height=\"{height}\" font-family=\"sans-serif\" \
             font-size=\"13\" fill=\"#1f2328\">\n<rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n{}</svg>\n",
            self.0
        );
        std::fs::write(Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs/images").join(name), document)
            .unwrap();
    }
}
