// Package fence is an Oncegate fence for net/http and database/sql, on PostgreSQL, MariaDB or MySQL. `oncegate example
// fence-table` prints its table. It was tested with Go 1.19, lib/pq 1.10 and go-sql-driver/mysql 1.5.
//
//	db, err := sql.Open("postgres", dsn) // if you limit the pool, do it before Wrap
//	db, fenced, err := fence.Wrap(db, os.Getenv("SETTLE_TOKEN"), regexp.MustCompile(`^/orders(/|$)`))
//	http.ListenAndServe(addr, fenced(mux)) // outside all middleware that uses the database
//
// Replace your *sql.DB with the one that Wrap returns, and keep no other. It finds a request's transaction in the
// context, so give it r.Context(), as in db.ExecContext and db.BeginTx. It refuses any other context, and so db.Exec
// and db.Begin too. For work that belongs to no request, such as a migration, use fence.Outside(ctx).
//
// The fence answers POST /oncegate/settle. The pattern must match only paths whose handlers do all their work through
// that database. A keyed request is one transaction, with the attempt's row and the response. The handler's own
// become savepoints. Send a job to a queue with fence.AfterCommit. A sync.Mutex can't guard data in the database,
// since the handler unlocks it before the commit. Lock the row instead, with SELECT ... FOR UPDATE.
package fence

import (
	"bytes"
	"context"
	"crypto/subtle"
	"database/sql"
	"database/sql/driver"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"reflect"
	"regexp"
	"strings"
	"sync"
	"time"
)

// Patience is how long a keyed request may take. Its transaction is then rolled back, which also ends any deadlock
// between the database's locks and the program's.
var Patience = time.Minute

var (
	// ErrNoRequest is the error of a statement whose context doesn't say which request it belongs to.
	ErrNoRequest = errors.New("the fence needs the request's context, as in db.ExecContext(r.Context(), ...), or else fence.Outside(ctx)")

	errEnded     = errors.New("the fence's transaction has been rolled back")
	errEndsIt    = errors.New("the fence needs BeginTx, Commit and Rollback, and no SQL that may end its transaction")
	errTwoAtOnce = errors.New("the fence needs one transaction at a time, and no write beside it")
	errLeftOpen  = errors.New("the fence needs the handler to end its transaction before it returns")

	quoted = regexp.MustCompile(`(?s)'[^']*'|--[^\n]*|/\*.*?\*/|\$\w*\$.*?\$\w*\$`)
	ends   = regexp.MustCompile(`(?i)(^|;)\s*(BEGIN|START|COMMIT|END|ABORT|PREPARE\s+TRANSACTION|ROLLBACK(\s+WORK|\s+TRANSACTION)?\s*(;|$|AND|RELEASE))`)
	// MariaDB commits by the way before these, and a procedure may commit too.
	commits = regexp.MustCompile(`(?i)(^|;)\s*(CREATE|ALTER|DROP|TRUNCATE|RENAME|LOCK|CALL|EXECUTE|SET\b.*AUTOCOMMIT)\b`)
	reads   = regexp.MustCompile(`(?is)^\s*SELECT\b.*?\bFROM\s+[\w."\x60]+(\s*$|\s+[^(\s])`)
)

// The gateway releases a key after these, so they must leave no work behind.
func isRolledBack(status int) bool {
	switch status {
	case 401, 403, 405, 411, 412, 413, 414, 415, 419, 421, 425, 426, 428, 429, 431:
		return true
	}
	return status >= 500
}

type contextKey struct{}

// Outside marks a context for work that is no part of a fenced request. Never use it for a handler's own writes.
func Outside(ctx context.Context) context.Context {
	return context.WithValue(ctx, contextKey{}, (*attempt)(nil))
}

// AfterCommit runs hook once the request's work has been committed, and never if that is rolled back.
// In a request with no key, it runs hook at once. So call it after your own Commit.
// The hook must use the context that it is given, since the handler's may have been cancelled by then.
func AfterCommit(ctx context.Context, hook func(context.Context)) {
	run := func() { hook(Outside(uncancelled{ctx})) }
	if a, _ := ctx.Value(contextKey{}).(*attempt); a != nil {
		a.Lock()
		committed := a.committed
		a.hooks = append(a.hooks, run)
		a.Unlock()
		if !committed {
			return
		}
	}
	run()
}

type fence struct {
	pool               *sql.DB
	token              string
	paths              *regexp.Regexp
	postgres           bool
	insert, save, read string
	level              sql.IsolationLevel
	places             chan struct{} // for attempts, if the pool is limited
}

// Wrap returns the database that handlers must use from now on, and the middleware.
func Wrap(pool *sql.DB, token string, paths *regexp.Regexp) (*sql.DB, func(http.Handler) http.Handler, error) {
	if token == "" {
		return nil, nil, errors.New("the fence needs a token")
	}
	var version string
	if err := pool.QueryRow("SELECT version()").Scan(&version); err != nil {
		return nil, nil, err
	}
	f := &fence{
		pool: pool, token: token, paths: paths, postgres: strings.HasPrefix(version, "PostgreSQL"),
		insert: "INSERT IGNORE INTO oncegate_attempts (id, acted) VALUES (?, ?)",
		save:   "UPDATE oncegate_attempts SET response = ? WHERE id = ? AND acted AND response = '{}'",
		read:   "SELECT acted, response FROM oncegate_attempts WHERE id = ?",
	}
	if f.postgres {
		f.insert = "INSERT INTO oncegate_attempts (id, acted) VALUES ($1, $2) ON CONFLICT DO NOTHING"
		f.save = "UPDATE oncegate_attempts SET response = $1 WHERE id = $2 AND acted AND response = '{}'"
		f.read = "SELECT acted, response FROM oncegate_attempts WHERE id = $1"
	} else {
		var level string
		query := "SHOW VARIABLES WHERE Variable_name IN ('tx_isolation', 'transaction_isolation')"
		if err := pool.QueryRow(query).Scan(new(string), &level); err != nil {
			return nil, nil, err
		}
		// Or else all the handler's transactions would read the one snapshot of its first statement.
		if level == "REPEATABLE-READ" {
			f.level = sql.LevelSerializable
		}
	}
	// An attempt keeps its connection to the end. One is left over for those that need a second, as for a Ping.
	if most := pool.Stats().MaxOpenConnections; most == 1 {
		return nil, nil, errors.New("the fence needs a pool of at least two connections")
	} else if most > 1 {
		f.places = make(chan struct{}, most-1)
	}
	return sql.OpenDB(connector{pool}), f.middleware, nil
}

func (f *fence) middleware(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var err error
		if id := r.Header.Get("Oncegate-Attempt"); id != "" {
			err = f.run(w, r, id, next)
		} else if r.URL.Path == "/oncegate/settle" {
			err = f.settle(w, r)
		} else {
			next.ServeHTTP(w, r.WithContext(Outside(r.Context())))
		}
		if err != nil {
			log.Printf("fence: %v", err)
			http.Error(w, "Internal Server Error", http.StatusInternalServerError)
		}
	})
}

func (f *fence) run(w http.ResponseWriter, r *http.Request, id string, next http.Handler) error {
	w.Header().Set("Oncegate-Attempt", id)
	if f.places != nil {
		f.places <- struct{}{}
		defer func() { <-f.places }()
	}
	life, cancel := context.WithTimeout(context.Background(), Patience)
	defer cancel()
	tx, err := f.pool.BeginTx(life, &sql.TxOptions{Isolation: f.level})
	if err != nil {
		return err
	}
	defer tx.Rollback() // after a panic too
	inserted, err := changesARow(tx.Exec(f.insert, id, true))
	if err != nil {
		return err
	}
	if !inserted { // it has been settled, or has come twice
		w.Header().Set("Oncegate-Outcome", "unknown")
		w.WriteHeader(http.StatusConflict)
		return nil
	}
	a, held := &attempt{fence: f, id: id, tx: tx}, &response{header: http.Header{}}
	next.ServeHTTP(held, r.WithContext(context.WithValue(uncancelled{r.Context()}, contextKey{}, a)))
	held.complete()
	hooks, err := a.finish(held)
	if err != nil {
		return err
	}
	for _, hook := range hooks {
		hook()
	}
	for name, values := range held.header {
		w.Header()[name] = append(w.Header()[name], values...)
	}
	// A success that has not used the transaction has gone round it. With no echo, the gateway stops trusting us.
	if held.status < 300 && held.status != 202 && !a.used && held.header.Get("Oncegate-Outcome") == "" {
		w.Header().Del("Oncegate-Attempt")
	}
	w.WriteHeader(held.status)
	w.Write(held.body.Bytes())
	return nil
}

func (f *fence) settle(w http.ResponseWriter, r *http.Request) error {
	if subtle.ConstantTimeCompare([]byte(r.Header.Get("Authorization")), []byte("Bearer "+f.token)) != 1 {
		w.WriteHeader(http.StatusUnauthorized)
		return nil
	}
	var asked struct{ Attempt, Path string }
	if err := json.NewDecoder(r.Body).Decode(&asked); err != nil {
		return err
	}
	if !f.paths.MatchString(asked.Path) {
		w.WriteHeader(http.StatusNotFound)
		return nil
	}
	// This waits for an open transaction, and shuts out a late one.
	if _, err := f.pool.ExecContext(r.Context(), f.insert, asked.Attempt, false); err != nil {
		return err
	}
	var acted bool
	var saved []byte
	if err := f.pool.QueryRowContext(r.Context(), f.read, asked.Attempt).Scan(&acted, &saved); err != nil {
		return err
	}
	answer := map[string]any{"attempt": asked.Attempt, "acted": acted}
	if err := json.Unmarshal(saved, &answer); err != nil {
		return err
	}
	w.Header().Set("Content-Type", "application/json")
	json.NewEncoder(w).Encode(answer)
	return nil
}

func changesARow(result sql.Result, err error) (bool, error) {
	if err != nil {
		return false, err
	}
	count, err := result.RowsAffected()
	return count > 0, err
}

// A handler that stopped because the gateway had hung up would have half of its work saved as the result.
type uncancelled struct{ context.Context }

func (uncancelled) Deadline() (time.Time, bool) { return time.Time{}, false }
func (uncancelled) Done() <-chan struct{}       { return nil }
func (uncancelled) Err() error                  { return nil }

// A response is kept back until the commit.
type response struct {
	status int
	header http.Header
	body   bytes.Buffer
}

func (r *response) Header() http.Header { return r.header }
func (r *response) Flush()              {}

func (r *response) WriteHeader(status int) {
	if r.status == 0 && status >= 200 {
		r.status = status
	}
}

func (r *response) Write(data []byte) (int, error) {
	r.WriteHeader(http.StatusOK)
	return r.body.Write(data)
}

// complete adds what net/http would.
func (r *response) complete() {
	r.WriteHeader(http.StatusOK)
	if _, stated := r.header["Content-Type"]; !stated && r.body.Len() > 0 && r.header.Get("Content-Encoding") == "" {
		r.header.Set("Content-Type", http.DetectContentType(r.body.Bytes()))
	}
}

// An attempt is a keyed request's transaction. A sql.Tx never moves to another connection.
type attempt struct {
	sync.Mutex
	*fence
	id        string
	tx        *sql.Tx
	inside    *conn // the one on which the handler has a transaction open
	refusal   error // it fails the request even if the handler ignores it, since some work would be missing
	used      bool
	committed bool
	hooks     []func()
}

func (a *attempt) finish(held *response) ([]func(), error) {
	a.Lock()
	defer a.Unlock()
	defer a.tx.Rollback()
	if isRolledBack(held.status) {
		return nil, nil
	}
	if a.refusal != nil {
		return nil, a.refusal
	}
	if a.inside != nil && held.status < 400 {
		return nil, errLeftOpen
	} else if a.inside != nil { // as when the handler leaves the rollback to a cancelled context
		if err := a.leave("fence_handler", false); err != nil {
			return nil, err
		}
	}
	lines := []string{}
	for name, values := range held.header {
		for _, value := range values {
			lines = append(lines, name+": "+value)
		}
	}
	saved, err := json.Marshal(map[string]any{"status": held.status, "headers": lines, "body_base64": append([]byte{}, held.body.Bytes()...)})
	if err != nil {
		return nil, err
	}
	if isThere, err := changesARow(a.tx.Exec(a.save, string(saved), a.id)); !isThere {
		return nil, fmt.Errorf("%w (%v)", errEnded, err)
	}
	if err := a.tx.Commit(); err != nil {
		return nil, err
	}
	a.committed = true
	return a.hooks, nil
}

func (a *attempt) refuse(why error) error {
	a.refusal = why
	return why
}

// leave ends a savepoint. One in which a statement has failed can only be rolled back.
func (a *attempt) leave(savepoint string, keep bool) (err error) {
	if keep {
		if _, err = a.tx.Exec("RELEASE SAVEPOINT " + savepoint); err == nil {
			return nil
		}
	}
	for _, step := range []string{"ROLLBACK TO SAVEPOINT ", "RELEASE SAVEPOINT "} {
		if _, lost := a.tx.Exec(step + savepoint); lost != nil {
			a.tx.Rollback()
			return lost
		}
	}
	return err
}

// statement runs one of the handler's.
func (a *attempt) statement(c *conn, query string, send func() error) error {
	a.Lock()
	defer a.Unlock()
	a.used = true
	text := quoted.ReplaceAllString(query, " ")
	switch {
	case ends.MatchString(text) || !a.postgres && commits.MatchString(text):
		return a.refuse(errEndsIt)
	case a.inside == c:
		err := send()
		// After a deadlock, MariaDB has rolled everything back, and would commit each further statement by itself.
		if err != nil && !a.postgres && a.tx.QueryRow(a.read+" AND acted", a.id).Scan(new(any), new(any)) != nil {
			a.tx.Rollback()
		}
		return err
	case a.inside != nil && !reads.MatchString(text):
		return a.refuse(errTwoAtOnce)
	}
	if _, err := a.tx.Exec("SAVEPOINT fence_statement"); err != nil { // so that the handler can go on after an error
		return err
	}
	if err := send(); err != nil {
		a.leave("fence_statement", false)
		return err
	}
	return a.leave("fence_statement", true)
}

// The rest is the driver behind the *sql.DB that Wrap returns.

type connector struct{ pool *sql.DB }

func (c connector) Connect(context.Context) (driver.Conn, error) { return &conn{pool: c.pool}, nil }
func (c connector) Driver() driver.Driver                        { return c.pool.Driver() }
func (c connector) Close() error                                 { return c.pool.Close() }

// A conn works in its request's attempt. If there is none, it borrows a connection of the pool.
type conn struct {
	pool     *sql.DB
	attempt  *attempt
	borrowed *sql.Conn
	tx       *sql.Tx // on the borrowed one
}

type session interface {
	ExecContext(context.Context, string, ...any) (sql.Result, error)
	QueryContext(context.Context, string, ...any) (*sql.Rows, error)
}

func (c *conn) IsValid() bool                             { return false } // so it is never used for another request
func (c *conn) CheckNamedValue(*driver.NamedValue) error  { return nil }   // the real driver does that
func (c *conn) Ping(ctx context.Context) error            { return c.pool.PingContext(ctx) }
func (c *conn) Prepare(query string) (driver.Stmt, error) { return statement{c, query}, nil }
func (c *conn) Begin() (driver.Tx, error)                 { return nil, ErrNoRequest }

func (c *conn) Close() error {
	if c.borrowed == nil {
		return nil
	}
	return c.borrowed.Close()
}

// bind finds out whose work this is. In a transaction that is known already.
func (c *conn) bind(ctx context.Context) (err error) {
	if c.tx != nil {
		return nil
	}
	a, known := ctx.Value(contextKey{}).(*attempt)
	if c.attempt != nil && (!known || a == c.attempt) {
		return nil
	}
	if !known {
		return ErrNoRequest
	}
	if c.attempt != nil {
		return errTwoAtOnce
	}
	if a != nil {
		a.Lock()
		committed := a.committed
		a.Unlock()
		if !committed {
			c.attempt = a
			return nil
		}
	}
	if c.borrowed == nil {
		c.borrowed, err = c.pool.Conn(ctx)
	}
	return err
}

func (c *conn) send(ctx context.Context, query string, named []driver.NamedValue, work func(session, []any) error) error {
	values := make([]any, len(named))
	for i, one := range named {
		if values[i] = one.Value; one.Name != "" {
			values[i] = sql.Named(one.Name, one.Value)
		}
	}
	switch err := c.bind(ctx); {
	case err != nil:
		return err
	case c.attempt != nil:
		return c.attempt.statement(c, query, func() error { return work(c.attempt.tx, values) })
	case c.tx != nil:
		return work(c.tx, values)
	}
	return work(c.borrowed, values)
}

func (c *conn) ExecContext(ctx context.Context, query string, named []driver.NamedValue) (result driver.Result, err error) {
	err = c.send(ctx, query, named, func(db session, values []any) (err error) {
		result, err = db.ExecContext(ctx, query, values...)
		return err
	})
	return result, err
}

func (c *conn) QueryContext(ctx context.Context, query string, named []driver.NamedValue) (driver.Rows, error) {
	found := &rows{}
	return found, c.send(ctx, query, named, func(db session, values []any) (err error) {
		if found.source, err = db.QueryContext(ctx, query, values...); err != nil {
			return err
		}
		if found.types, err = found.source.ColumnTypes(); err != nil || c.attempt == nil {
			return err
		}
		return found.readAll() // the attempt's one connection must be free for the next statement
	})
}

func (c *conn) BeginTx(ctx context.Context, options driver.TxOptions) (_ driver.Tx, err error) {
	if err := c.bind(ctx); err != nil {
		return nil, err
	}
	level, a := sql.IsolationLevel(options.Isolation), c.attempt
	if a == nil {
		c.tx, err = c.borrowed.BeginTx(ctx, &sql.TxOptions{Isolation: level, ReadOnly: options.ReadOnly})
		return c, err
	}
	a.Lock()
	defer a.Unlock()
	if a.inside != nil {
		return nil, a.refuse(errTwoAtOnce)
	}
	if _, err := a.tx.Exec("SAVEPOINT fence_handler"); err != nil {
		return nil, err
	}
	if level != sql.LevelDefault { // PostgreSQL accepts the level that is in force, and no other
		if _, err := a.tx.Exec("SET TRANSACTION ISOLATION LEVEL " + level.String()); err != nil {
			a.leave("fence_handler", false)
			return nil, a.refuse(fmt.Errorf("the fence needs the connection's own isolation level: %w", err))
		}
	}
	a.inside = c
	return c, nil
}

func (c *conn) Commit() error   { return c.end(true) }
func (c *conn) Rollback() error { return c.end(false) }

func (c *conn) end(commit bool) error {
	if a := c.attempt; a != nil {
		a.Lock()
		defer a.Unlock()
		a.inside = nil
		return a.leave("fence_handler", commit)
	}
	tx := c.tx
	if c.tx = nil; commit {
		return tx.Commit()
	}
	return tx.Rollback()
}

type statement struct {
	conn  *conn
	query string
}

func (s statement) Close() error                               { return nil }
func (s statement) NumInput() int                              { return -1 }
func (s statement) Exec([]driver.Value) (driver.Result, error) { return nil, ErrNoRequest }
func (s statement) Query([]driver.Value) (driver.Rows, error)  { return nil, ErrNoRequest }

func (s statement) ExecContext(ctx context.Context, named []driver.NamedValue) (driver.Result, error) {
	return s.conn.ExecContext(ctx, s.query, named)
}

func (s statement) QueryContext(ctx context.Context, named []driver.NamedValue) (driver.Rows, error) {
	return s.conn.QueryContext(ctx, s.query, named)
}

type rows struct {
	source *sql.Rows
	types  []*sql.ColumnType
	ahead  [][]driver.Value // those that have been read from source already
	isRead bool             // all of them
}

func (r *rows) Close() error                            { return r.source.Close() }
func (r *rows) ColumnTypeDatabaseTypeName(i int) string { return r.types[i].DatabaseTypeName() }
func (r *rows) ColumnTypeScanType(i int) reflect.Type   { return r.types[i].ScanType() }

func (r *rows) Columns() (names []string) {
	for _, column := range r.types {
		names = append(names, column.Name())
	}
	return names
}

func (r *rows) Next(row []driver.Value) error {
	if !r.isRead {
		return r.read(row)
	}
	if len(r.ahead) == 0 {
		return io.EOF
	}
	copy(row, r.ahead[0])
	r.ahead = r.ahead[1:]
	return nil
}

func (r *rows) read(row []driver.Value) error {
	if !r.source.Next() {
		if err := r.source.Err(); err != nil {
			return err
		}
		return io.EOF
	}
	places := make([]any, len(row))
	for i := range row {
		places[i] = (*any)(&row[i])
	}
	return r.source.Scan(places...)
}

func (r *rows) readAll() error {
	for {
		row := make([]driver.Value, len(r.types))
		if err := r.read(row); err == io.EOF {
			r.isRead = true
			return r.source.Close()
		} else if err != nil {
			r.source.Close()
			return err
		}
		r.ahead = append(r.ahead, row)
	}
}
