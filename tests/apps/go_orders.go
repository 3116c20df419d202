// Orders in PostgreSQL or MariaDB, behind examples/go/fence.go. It is built beside a copy of that.
package main

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"net/http"
	"net/url"
	"os"
	"regexp"
	"strings"
	"time"

	"./fence"
	_ "github.com/go-sql-driver/mysql"
	_ "github.com/lib/pq"
)

var (
	db, ownPool *sql.DB
	first       = "$1"
)

type session interface {
	ExecContext(context.Context, string, ...any) (sql.Result, error)
	QueryRowContext(context.Context, string, ...any) *sql.Row
}

type request struct {
	ctx         context.Context
	w           http.ResponseWriter
	Item, stall string
}

// The handlers panic on an error, and `try` catches that.
func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func try(work func()) (failure any) {
	defer func() { failure = recover() }()
	work()
	return nil
}

func (r request) stallAt(point string) {
	if r.stall == point {
		os.WriteFile("at-"+r.Item, nil, 0o600)
		for _, err := os.Stat("stall"); err == nil; _, err = os.Stat("stall") {
			time.Sleep(100 * time.Millisecond)
		}
	}
}

func (r request) exec(on session, query string) { must(on.ExecContext(r.ctx, query)) }
func (r request) addAnn(on session)             { r.exec(on, "INSERT INTO customers VALUES ('ann')") }

func (r request) place(on session, suffix string) (id int) {
	must(0, on.QueryRowContext(r.ctx, "INSERT INTO orders (item) VALUES ("+first+") RETURNING id", r.Item+suffix).Scan(&id))
	r.stallAt("inside")
	return id
}

func (r request) script() {
	r.exec(db, map[string]string{"?": "CREATE TABLE IF NOT EXISTS notes (id int)", "$1": "SELECT 1; COMMIT"}[first])
}

func (r request) transaction(level sql.IsolationLevel, work func(*sql.Tx) int) int {
	tx := must(db.BeginTx(r.ctx, &sql.TxOptions{Isolation: level}))
	defer tx.Rollback()
	id := work(tx)
	return must(id, tx.Commit())
}

func (r request) placeAlone(suffix string) int {
	return r.transaction(0, func(tx *sql.Tx) int { return r.place(tx, suffix) })
}

func (r request) answer(status int, body map[string]any) {
	r.w.Header().Set("Content-Type", "application/json")
	r.w.WriteHeader(status)
	json.NewEncoder(r.w).Encode(body)
}

func (r request) status(status int) { r.answer(status, map[string]any{}) }

func (r request) placed(id int) {
	r.w.Header().Set("Location", fmt.Sprint("/orders/", id))
	http.SetCookie(r.w, &http.Cookie{Name: "a", Value: "1"})
	http.SetCookie(r.w, &http.Cookie{Name: "b", Value: "2"})
	r.answer(201, map[string]any{"id": id, "item": r.Item})
}

var handlers = map[string]func(request){
	"":      func(r request) { r.placed(r.placeAlone("")) },
	"plain": func(r request) { r.placed(r.placeAlone("")) },
	"bare":  func(r request) { r.placed(r.place(db, "")) },
	"rollback": func(r request) {
		try(func() { r.transaction(0, func(tx *sql.Tx) int { r.place(tx, "-lost"); r.addAnn(tx); return 0 }) })
		r.stallAt("between")
		r.placed(r.place(db, ""))
	},
	"early": func(r request) { r.placeAlone("-first"); r.stallAt("between"); r.placed(r.placeAlone("")) },
	"nested": func(r request) {
		r.placed(r.transaction(0, func(tx *sql.Tx) int {
			r.exec(tx, "SAVEPOINT one")
			try(func() { r.place(tx, "-lost"); r.addAnn(tx) })
			r.exec(tx, "ROLLBACK TO SAVEPOINT one")
			return r.place(tx, "")
		}))
	},
	"strict": func(r request) {
		r.placed(r.transaction(sql.LevelSerializable, func(tx *sql.Tx) int { return r.place(tx, "") }))
	},
	"aside": func(r request) {
		r.placed(r.transaction(0, func(tx *sql.Tx) int { id := r.place(tx, ""); r.place(db, "-first"); return id }))
	},
	// With a prepared statement, while it is still reading the rows of another.
	"function": func(r request) {
		customers := must(db.QueryContext(r.ctx, "SELECT name FROM customers"))
		defer customers.Close()
		for id := 0; customers.Next(); r.placed(id) {
			statement := must(db.Prepare("SELECT place(" + first + ")"))
			defer statement.Close()
			must(0, statement.QueryRowContext(r.ctx, r.Item).Scan(&id))
		}
	},
	"stubborn": func(r request) {
		if try(func() { r.placed(r.placeAlone("")) }) != nil {
			r.placed(r.place(db, ""))
		}
	},
	"by_hand": func(r request) {
		conn := must(db.Conn(r.ctx))
		defer conn.Close()
		r.exec(conn, "BEGIN")
		r.place(conn, "-lost")
		r.exec(conn, "ROLLBACK")
		r.exec(conn, "BEGIN")
		id := r.place(conn, "")
		r.exec(conn, "/* done; */ commit;")
		r.placed(id)
	},
	"script":    func(r request) { id := r.place(db, ""); r.script(); r.placed(id) },
	"hushed":    func(r request) { id := r.place(db, ""); try(r.script); r.placed(id) },
	"procedure": func(r request) { r.exec(db, "CALL commit_an_order()"); r.placed(r.place(db, "")) },
	"recheck": func(r request) {
		r.exec(db, "SELECT * FROM customers")
		if r.stallAt("between"); db.QueryRowContext(r.ctx, "SELECT id FROM orders").Scan(new(int)) == nil {
			r.status(409)
		} else {
			r.placed(r.place(db, ""))
		}
	},
	"ping": func(r request) { id := r.place(db, ""); must(0, db.PingContext(r.ctx)); r.placed(id) },
	"left_to_cancel": func(r request) {
		ctx, cancel := context.WithCancel(r.ctx)
		defer cancel()
		r.place(must(db.BeginTx(ctx, nil)), "")
		r.status(422)
	},
	"conflict": func(r request) { try(func() { r.addAnn(db) }); r.status(409) },
	"swallowed": func(r request) {
		try(func() { r.transaction(0, func(tx *sql.Tx) int { try(func() { r.addAnn(tx) }); return 0 }) })
		r.status(409)
	},
	"dry": func(r request) {
		try(func() { r.transaction(0, func(tx *sql.Tx) int { panic(r.place(tx, "")) }) })
		r.status(200)
	},
	"refused":   func(r request) { r.exec(db, "SELECT count(*) FROM customers"); r.status(403) },
	"forbidden": func(r request) { r.place(db, ""); r.status(403) },
	"bug":       func(r request) { r.transaction(0, func(tx *sql.Tx) int { panic(r.place(tx, "")) }) },
	"late_bug":  func(r request) { panic(r.place(db, "")) },
	"uncommittable": func(r request) {
		r.placed(r.transaction(0, func(tx *sql.Tx) int { r.exec(tx, "INSERT INTO coupons VALUES ('used')"); return r.place(tx, "") }))
	},
	"elsewhere":  func(r request) { r.placed(r.place(ownPool, "")) },
	"no_context": func(r request) { r.ctx = context.Background(); r.placed(r.place(db, "")) },
	"reconnect": func(r request) {
		try(func() {
			r.transaction(0, func(tx *sql.Tx) int { r.place(tx, "-lost"); r.stallAt("between"); return r.place(tx, "-lost") })
		})
		r.placed(r.place(db, ""))
	},
	"deadlock": func(r request) {
		r.placed(r.transaction(0, func(tx *sql.Tx) int {
			r.exec(tx, "SELECT * FROM customers WHERE name = 'ann' FOR UPDATE")
			r.stallAt("between")
			try(func() { r.exec(tx, "INSERT INTO customers VALUES ('bob')") })
			return r.place(tx, "")
		}))
	},
	"job": func(r request) {
		id := r.place(db, "")
		ctx, cancel := context.WithCancel(r.ctx)
		defer cancel()
		fence.AfterCommit(ctx, func(ctx context.Context) { must(0, db.PingContext(ctx)); os.WriteFile("job-"+r.Item, nil, 0o600) })
		if r.stallAt("between"); r.Item == "fails" {
			panic(errors.New("a bug in the handler"))
		}
		r.placed(id)
	},
}

func order(w http.ResponseWriter, asked *http.Request) {
	r := request{ctx: asked.Context(), w: w, stall: asked.URL.Query().Get("stall")}
	if failure := try(func() { must(0, json.NewDecoder(asked.Body).Decode(&r)); handlers[asked.URL.Query().Get("how")](r) }); failure != nil {
		log.Print(failure)
		r.status(500)
	}
}

func main() {
	driver, dsn := "postgres", os.Getenv("DATABASE_URL")+"?sslmode=disable"
	if strings.HasPrefix(dsn, "mariadb") {
		parts := must(url.Parse(dsn))
		driver, dsn, first = "mysql", fmt.Sprintf("%s@tcp(%s)%s", parts.User, parts.Host, parts.Path), "?"
	}
	db, ownPool = must(sql.Open(driver, dsn)), must(sql.Open(driver, dsn))
	db.SetMaxIdleConns(32)
	db.SetMaxOpenConns(32)
	fencedDB, fenced, err := fence.Wrap(db, os.Getenv("SETTLE_TOKEN"), regexp.MustCompile(`^/orders$`))
	db = must(fencedDB, err)
	http.HandleFunc("/orders", order)
	log.Fatal(http.ListenAndServe("127.0.0.1:"+os.Getenv("PORT"), fenced(http.DefaultServeMux)))
}
