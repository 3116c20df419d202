<?php

// An Oncegate fence for Laravel, on PostgreSQL, MariaDB or MySQL. `oncegate example fence-table` prints its table.
// It was tested with Laravel 8.83 on PHP 8.2. Save it as app/Http/Middleware/Fence.php, and make it the first
// global middleware:
//
//     $middleware->prepend(\App\Http\Middleware\Fence::class);       // bootstrap/app.php, from Laravel 11 on
//     protected $middleware = [\App\Http\Middleware\Fence::class,    // app/Http/Kernel.php, before that
//
// Then add this to config/services.php:
//
//     'oncegate' => ['token' => env('SETTLE_TOKEN'), 'paths' => '#^/api/orders(/|$)#'],
//
// It answers POST /oncegate/settle. `paths` must match only routes that do all their work on the default connection.
// A keyed request is one transaction, with the attempt's row and the response. The controller's own become savepoints,
// and its session, queued jobs and afterCommit callbacks wait for the end. Laravel does not reconnect during such a
// request. Cache::lock can't guard data in the database, since it is released before the commit. Use lockForUpdate.

namespace App\Http\Middleware;

use Closure;
use Illuminate\Bus\UniqueLock;
use Illuminate\Contracts\Queue\ShouldBeUnique;
use Illuminate\Database\DatabaseTransactionsManager;
use Illuminate\Http\Request;
use Illuminate\Support\Facades\DB;
use Illuminate\Support\Facades\Queue;
use PDO;
use PDOException;
use PDOStatement;
use RuntimeException;
use SessionHandlerInterface;
use Symfony\Component\HttpFoundation\Response;
use Throwable;

class Fence
{
    // The gateway releases a key after these, so they must leave no work behind. Nor may a 5xx.
    private const ROLLED_BACK = [401, 403, 405, 411, 412, 413, 414, 415, 419, 421, 425, 426, 428, 429, 431];

    private const SAVE = "UPDATE oncegate_attempts SET response = ? WHERE id = ? AND acted AND response = '{}'";

    public function handle(Request $request, Closure $next): Response
    {
        if ($attempt = (string) $request->header('Oncegate-Attempt')) {
            return $this->run($attempt, fn () => $next($request));
        }

        return $request->is('oncegate/settle') ? $this->settle($request) : $next($request);
    }

    private function insert(PDO $pdo, string $attempt, bool $acted): bool
    {
        $insert = $pdo->prepare($pdo->getAttribute(PDO::ATTR_DRIVER_NAME) == 'pgsql'
            ? 'INSERT INTO oncegate_attempts (id, acted) VALUES (?, ?) ON CONFLICT DO NOTHING'
            : 'INSERT IGNORE INTO oncegate_attempts (id, acted) VALUES (?, ?)');
        $insert->execute([$attempt, (int) $acted]);

        return $insert->rowCount() > 0;
    }

    // The primary's connection, after Laravel has had its last chance to replace a dead one.
    private function pdo(): PDO
    {
        DB::select('SELECT 1', [], false);

        return DB::getPdo();
    }

    private function run(string $attempt, Closure $next): Response
    {
        [$pdo, $db, $name] = [$this->pdo(), DB::connection(), DB::getDefaultConnection()];
        [$readPdo, $manager] = [$db->getRawReadPdo(), app('db.transactions')];
        $extensions = (fn () => $this->extensions)->call(app('db'));
        $afterResponse = (fn () => $this->terminatingCallbacks)->call(app());
        $committed = false;
        $this->avoidAnOldSnapshot($pdo);
        $pdo->beginTransaction();
        try {
            if (! $this->insert($pdo, $attempt, true)) { // it has been settled, or has come twice
                return new Response('', 409, ['Oncegate-Outcome' => 'unknown']);
            }
            // Laravel goes on believing that it has no transaction open.
            $db->setPdo($nested = new FencedPdo($pdo))->setReadPdo($nested);
            $db->setTransactionManager(app()->instance('db.transactions', $hooks = new FencedHooks));
            // Every way to a new connection comes through here. Its work would commit with no row for the attempt.
            DB::extend($name, fn ($config, $wanted) => $wanted == $name
                ? $nested->refuse('a request to keep its connection')
                : ($extensions[$name] ?? [app('db.factory'), 'make'])($config, $wanted)); // one whose driver has that name
            $this->holdJobsBack($name);
            $this->refuseUniqueJobs();
            $this->holdTheSessionBack($hooks);

            $response = $this->whole($next());
            $status = $response->getStatusCode();
            if ($status < 500 && ! in_array($status, self::ROLLED_BACK)) {
                $nested->finish();
                $save = $pdo->prepare(self::SAVE);
                $save->execute([$this->saved($response), $attempt]);
                $save->rowCount() or throw new RuntimeException("The fence's transaction has been rolled back");
                $committed = $pdo->commit();
            }
        } finally {
            $committed or (fn () => $this->terminatingCallbacks = $afterResponse)->call(app());
            (fn () => $this->extensions = $extensions)->call(app('db'));
            $db->setPdo($pdo)->setReadPdo($readPdo)->setTransactionManager(app()->instance('db.transactions', $manager));
            try {
                $pdo->inTransaction() and $pdo->rollBack();
            } catch (Throwable) {
                $db->disconnect();
            }
        }
        foreach ($committed ? $hooks->due : [] as $hook) {
            rescue($hook);
        }
        // A success that has not used the transaction has gone round it. With no echo, the gateway stops trusting us.
        if ($nested->used || $status >= 300 || $status == 202 || $response->headers->has('Oncegate-Outcome')) {
            $response->headers->set('Oncegate-Attempt', $attempt);
        }

        return $response;
    }

    // Under REPEATABLE READ, all the controller's transactions would read the one snapshot of its first statement.
    private function avoidAnOldSnapshot(PDO $pdo): void
    {
        $level = "SHOW VARIABLES WHERE Variable_name IN ('tx_isolation', 'transaction_isolation')";
        if ($pdo->getAttribute(PDO::ATTR_DRIVER_NAME) != 'pgsql' && $pdo->query($level)->fetchAll()[0][1] == 'REPEATABLE-READ') {
            $pdo->exec('SET TRANSACTION ISOLATION LEVEL SERIALIZABLE');
        }
    }

    // Its lock would outlast a rollback, and Laravel would then drop the job of the next attempt.
    private function refuseUniqueJobs(): void
    {
        static $done = false;
        $done or Queue::createPayloadUsing(function ($connection, $queue, $payload) {
            $job = $payload['data']['command'] ?? null;
            if ($job instanceof ShouldBeUnique && ($pdo = DB::getRawPdo()) instanceof FencedPdo) {
                $cache = method_exists($job, 'uniqueVia') ? $job->uniqueVia() : app('cache.store');
                $id = method_exists($job, 'uniqueId') ? $job->uniqueId() : $job->uniqueId ?? '';
                method_exists(UniqueLock::class, 'release')
                    ? (new UniqueLock($cache))->release($job)
                    : $cache->lock('laravel_unique_job:'.$job::class.$id)->forceRelease();
                $pdo->refuse('a unique job to be dispatched inside DB::afterCommit()');
            }

            return [];
        });
        $done = true;
    }

    // Or else the next attempt could find an empty cart, and no order. A session in a cookie leaves with the response.
    private function holdTheSessionBack(FencedHooks $hooks): void
    {
        if (! in_array(config('session.driver'), [null, 'array', 'cookie', 'database'])) {
            (fn () => $this->handler = new FencedSession($this->handler, $hooks))->call(app('session')->driver());
        }
    }

    // A job that runs at once, or that goes into a table on the same connection, is part of the transaction already.
    private function holdJobsBack(string $database): void
    {
        foreach (config('queue.connections', []) as $name => $queue) {
            if ($queue['driver'] == 'sync' || $queue['driver'] == 'database' && ($queue['connection'] ?? $database) == $database) {
                continue;
            }
            config(["queue.connections.$name.after_commit" => true]);
            if (Queue::connected($name)) {
                (fn () => $this->dispatchAfterCommit = true)->call(Queue::connection($name));
            }
        }
    }

    // A streamed response does its work only when it is sent.
    private function whole(Response $response): Response
    {
        if ($response->getContent() !== false) {
            return $response;
        }
        $body = '';
        ob_start(function (string $chunk) use (&$body) {
            $body .= $chunk;

            return '';
        });
        try {
            $response->sendContent();
        } finally {
            ob_end_flush();
        }
        $whole = new Response($body, $response->getStatusCode());
        $whole->headers = $response->headers;

        return $whole;
    }

    private function saved(Response $response): string
    {
        $lines = [];
        foreach ($response->headers->allPreserveCase() as $name => $values) {
            array_push($lines, ...array_map(fn ($value) => "$name: $value", $values));
        }
        $body = base64_encode($response->getContent());

        return json_encode(['status' => $response->getStatusCode(), 'headers' => $lines, 'body_base64' => $body], JSON_THROW_ON_ERROR);
    }

    private function settle(Request $request): Response
    {
        $token = (string) config('services.oncegate.token');
        if ($token === '' || ! hash_equals("Bearer $token", (string) $request->header('Authorization'))) {
            return new Response('', 401);
        }
        ['attempt' => $attempt, 'path' => $path] = json_decode($request->getContent(), true, flags: JSON_THROW_ON_ERROR);
        if (! preg_match(config('services.oncegate.paths'), $path)) {
            return new Response('', 404);
        }
        $this->insert($this->pdo(), $attempt, false); // this waits for an open transaction, and shuts out a late one
        $row = DB::selectOne('SELECT acted, response FROM oncegate_attempts WHERE id = ?', [$attempt], false);

        return response()->json(['attempt' => $attempt, 'acted' => (bool) $row->acted] + json_decode($row->response, true));
    }
}

// What Laravel takes for its connection during a keyed request. It turns transactions into savepoints.
class FencedPdo extends PDO
{
    private const QUOTED = '~\'[^\']*\'|--[^\n]*|/\*.*?\*/|(\$\w*\$).*?\1~s';

    private const ENDS = '/(^|;)\s*(BEGIN|START|COMMIT|END|ABORT|PREPARE\s+TRANSACTION|ROLLBACK(?!\s+TO))\b/i';

    // MariaDB commits by the way before these, and a procedure may commit too.
    private const COMMITS = '/(^|;)\s*(CREATE|ALTER|DROP|TRUNCATE|RENAME|LOCK|CALL|EXECUTE|SET\b.*AUTOCOMMIT)\b/i';

    public bool $used = false;

    private bool $inside = false; // the controller has a transaction open

    private bool $postgres;

    private ?Throwable $refusal = null;

    public function __construct(private PDO $real)
    {
        $this->postgres = $real->getAttribute(PDO::ATTR_DRIVER_NAME) == 'pgsql';
        $real->exec('SAVEPOINT fence');
    }

    // The request fails even if its controller catches this, since a part of its work would be missing.
    public function refuse(string $need): void
    {
        throw $this->refusal = new RuntimeException("The fence needs $need");
    }

    // Keeps what has been done so far, and marks the place to which the next statement or transaction may go back.
    private function mark(): void
    {
        if ($this->postgres) {
            try {
                $this->real->exec('RELEASE fence; SAVEPOINT fence');
            } catch (PDOException) { // the last statement has failed, and the controller has gone on
                $this->real->exec('ROLLBACK TO fence');
            }
        } else {
            $this->real->exec('SAVEPOINT fence');
        }
    }

    private function before(string $sql = ''): void
    {
        $text = preg_replace(self::QUOTED, ' ', $sql) ?? $sql;
        if (preg_match(self::ENDS, $text) || ! $this->postgres && preg_match(self::COMMITS, $text)) {
            $this->refuse('DB::transaction(), and no SQL that may end its transaction');
        }
        if (! $this->inside) {
            $this->mark();
        } elseif (! $this->postgres) {
            $this->real->exec('DO 0'); // after an error, inTransaction() knows nothing until the next statement
        }
        // After a deadlock, MariaDB has rolled everything back, and would commit each further statement by itself.
        $this->real->inTransaction() or throw new RuntimeException("The fence's transaction has been rolled back");
        $this->used = $this->used || $sql !== '';
    }

    // Rolls back what the controller has left open, as closing its connection would.
    public function finish(): void
    {
        $this->refusal and throw $this->refusal;
        $this->inside and $this->rollBack();
        $this->before();
    }

    public function beginTransaction(): bool
    {
        $this->inside and throw new PDOException('There is already an active transaction');
        $this->before();

        return $this->inside = true;
    }

    public function commit(): bool
    {
        $this->inside or throw new PDOException('There is no active transaction');
        $this->inside = false;
        $this->before();

        return true;
    }

    public function rollBack(): bool
    {
        $this->inside or throw new PDOException('There is no active transaction');
        $this->inside = false;
        $this->real->exec('ROLLBACK TO SAVEPOINT fence');

        return true;
    }

    public function inTransaction(): bool
    {
        return $this->inside;
    }

    public function prepare(string $query, array $options = []): PDOStatement|false
    {
        $guarded = [FencedStatement::class, [fn () => $this->before($query)]];

        return $this->real->prepare($query, [PDO::ATTR_STATEMENT_CLASS => $guarded] + $options);
    }

    public function exec(string $statement): int|false
    {
        $this->before($statement);

        return $this->real->exec($statement);
    }

    public function query(string $query, ?int $fetchMode = null, mixed ...$fetchModeArgs): PDOStatement|false
    {
        $this->before($query);

        return $this->real->query($query, $fetchMode, ...$fetchModeArgs);
    }

    public function lastInsertId(?string $name = null): string|false
    {
        return $this->real->lastInsertId($name);
    }

    public function quote(string $string, int $type = PDO::PARAM_STR): string|false
    {
        return $this->real->quote($string, $type);
    }

    public function getAttribute(int $attribute): mixed
    {
        return $this->real->getAttribute($attribute);
    }
}

class FencedStatement extends PDOStatement
{
    private function __construct(private Closure $before)
    {
    }

    public function execute(?array $params = null): bool
    {
        ($this->before)();

        return parent::execute($params);
    }
}

// Writes a session only after the commit.
class FencedSession implements SessionHandlerInterface
{
    public function __construct(private SessionHandlerInterface $real, private FencedHooks $hooks)
    {
    }

    private function change(Closure $change): bool
    {
        app('db.transactions') === $this->hooks ? $this->hooks->due[] = $change : $change();

        return true;
    }

    public function write(string $id, string $data): bool
    {
        return $this->change(fn () => $this->real->write($id, $data));
    }

    public function destroy(string $id): bool
    {
        return $this->change(fn () => $this->real->destroy($id));
    }

    public function read(string $id): string|false
    {
        return $this->real->read($id);
    }

    public function gc(int $max_lifetime): int|false
    {
        return (int) $this->real->gc($max_lifetime);
    }

    public function open(string $path, string $name): bool
    {
        return $this->real->open($path, $name);
    }

    public function close(): bool
    {
        return $this->real->close();
    }
}

// Collects the callbacks that Laravel would run after a commit.
class FencedHooks extends DatabaseTransactionsManager
{
    public array $due = [];

    public function addCallback($callback)
    {
        parent::addCallback(fn () => $this->due[] = $callback);
    }
}
