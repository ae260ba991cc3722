// Package live is a web page that shows the example's resources as they change, and the cache's status.
//
// Its files hold no data, so anyone may load them. The data needs a key, which a sign-in link
// carries in its fragment, where no server or log sees it. The page trades the key for a cookie.
package live

import (
	"crypto/hmac"
	"crypto/sha256"
	"embed"
	"encoding/base64"
	"io"
	"net/http"

	"k8s.io/apiserver/pkg/server/mux"
)

const (
	pagePath    = "/live/"
	sessionPath = pagePath + "session"

	policy = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; " +
		"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)

//go:embed page
var embedded embed.FS

type file struct{ name, contentType string }

// files is by URL path.
var files = map[string]file{
	pagePath:                {"index.html", "text/html; charset=utf-8"},
	pagePath + "main.js":    {"main.js", "text/javascript; charset=utf-8"},
	pagePath + "session.js": {"session.js", "text/javascript; charset=utf-8"},
	pagePath + "table.js":   {"table.js", "text/javascript; charset=utf-8"},
	pagePath + "patch.js":   {"patch.js", "text/javascript; charset=utf-8"},
	pagePath + "status.js":  {"status.js", "text/javascript; charset=utf-8"},
	pagePath + "style.css":  {"style.css", "text/css; charset=utf-8"},
	pagePath + "icon.svg":   {"icon.svg", "image/svg+xml"},
}

// Page is the live page of one server.
type Page struct {
	serverURL string
	key       string
	// cookie is the cookie's name. Browsers do not keep cookies apart by port.
	cookie string
	// id tells the page that a server at the same address has other data than the one before.
	id string
}

// New returns the page of the server at a URL. Its key is derived from secret, so that it lasts
// as long as that does, and does not give it away.
func New(serverURL, secret string) *Page {
	derive := func(purpose string) string {
		mac := hmac.New(sha256.New, []byte(secret))
		mac.Write([]byte(purpose))
		return base64.RawURLEncoding.EncodeToString(mac.Sum(nil)[:18])
	}
	return &Page{
		serverURL: serverURL,
		key:       derive("live page key"),
		cookie:    "__Host-crowsnest-" + derive("live page cookie")[:8],
		id:        derive("live page id"),
	}
}

// Link returns the URL that signs a browser in.
func (p *Page) Link() string { return p.serverURL + pagePath + "#key=" + p.key }

// Install serves the page. The server must have been configured with Admit.
func (p *Page) Install(mux *mux.PathRecorderMux) {
	for path, f := range files {
		mux.UnlistedHandleFunc(path, func(w http.ResponseWriter, req *http.Request) {
			header := w.Header()
			header.Set("Content-Type", f.contentType)
			header.Set("Content-Security-Policy", policy)
			header.Set("X-Content-Type-Options", "nosniff")
			header.Set("Referrer-Policy", "no-referrer")
			http.ServeFileFS(w, req, embedded, "page/"+f.name)
		})
	}
	mux.UnlistedHandleFunc(sessionPath, func(w http.ResponseWriter, req *http.Request) {
		if req.Method == http.MethodGet {
			w.Header().Set("Content-Type", "text/plain")
			_, _ = io.WriteString(w, p.id) // fails only if the browser has left
			return
		}
		http.SetCookie(w, &http.Cookie{Name: p.cookie, Value: p.key, Path: "/", Secure: true, HttpOnly: true, SameSite: http.SameSiteStrictMode})
		w.WriteHeader(http.StatusNoContent)
	})
}
